/* One 16-bit float at a time, in plain C. */
#ifndef GGUFSMITH_HALF_H
#define GGUFSMITH_HALF_H

#include <stdint.h>
#include <string.h>

#define F16_LARGEST 65504.0f
#define F16_SMALLEST 0x1p-24f
/* The least magnitude that rounds to infinity. */
#define F16_OVERFLOW 65520.0f

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t load_u16(const void *from) {
    uint16_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline void store_u16(void *to, uint16_t value) { memcpy(to, &value, sizeof value); }

static inline float float_of_half(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude >= 0x7c00) return float_of_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude >= 0x0400) return float_of_bits(sign | ((magnitude << 13) + (112u << 23)));
    return float_of_bits(sign | bits_of_float((float)magnitude * F16_SMALLEST));
}

/* Rounds to nearest, ties to even. */
static inline uint16_t half_of_float(float value) {
    const uint32_t bits = bits_of_float(value), magnitude = bits & 0x7fffffff;
    const uint32_t sign = (bits >> 16) & 0x8000;
    uint32_t half;
    if (magnitude > 0x7f800000) {
        half = 0x7e00;
    } else if (magnitude >= bits_of_float(F16_OVERFLOW)) {
        half = 0x7c00;
    } else if (magnitude < bits_of_float(0x1p-14f)) {
        /* Floats just above a half are spaced as subnormal f16 is, so the addition does the rounding. */
        half = bits_of_float(float_of_bits(magnitude) + 0.5f) - bits_of_float(0.5f);
    } else {
        half = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    }
    return (uint16_t)(sign | half);
}

#endif
