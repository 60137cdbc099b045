/* The vector operations on 64-bit NEON, two registers a vector. simd_portable.h says what each one does. */
#include <arm_neon.h>

typedef struct {
    float32x4_t low, high;
} vf;
typedef struct {
    int32x4_t low, high;
} vi;

#define UNARY(type, operation) \
    return (type) { operation(a.low), operation(a.high) }
#define BINARY(type, operation) \
    return (type) { operation(a.low, b.low), operation(a.high, b.high) }
#define UNSIGNED vreinterpretq_u32_s32
#define SIGNED vreinterpretq_s32_u32
#define MASK(operation) \
    return (vi) { SIGNED(operation(a.low, b.low)), SIGNED(operation(a.high, b.high)) }

INLINE vf vf_set(float a) { return (vf){vdupq_n_f32(a), vdupq_n_f32(a)}; }
INLINE vi vi_set(int32_t a) { return (vi){vdupq_n_s32(a), vdupq_n_s32(a)}; }
INLINE float vf_first(vf a) { return vgetq_lane_f32(a.low, 0); }

INLINE vf vf_load(const void *from) {
    const uint8_t *bytes = from;
    return (vf){vreinterpretq_f32_u8(vld1q_u8(bytes)), vreinterpretq_f32_u8(vld1q_u8(bytes + 16))};
}

INLINE void vf_store(void *to, vf a) {
    vst1q_u8(to, vreinterpretq_u8_f32(a.low));
    vst1q_u8((uint8_t *)to + 16, vreinterpretq_u8_f32(a.high));
}

INLINE vi vf_bits(vf a) { UNARY(vi, vreinterpretq_s32_f32); }
INLINE vf vf_of_bits(vi a) { UNARY(vf, vreinterpretq_f32_s32); }
INLINE vf vf_of_int(vi a) { UNARY(vf, vcvtq_f32_s32); }
INLINE vi vf_truncate(vf a) { UNARY(vi, vcvtq_s32_f32); }

INLINE vf vf_add(vf a, vf b) { BINARY(vf, vaddq_f32); }
INLINE vf vf_sub(vf a, vf b) { BINARY(vf, vsubq_f32); }
INLINE vf vf_mul(vf a, vf b) { BINARY(vf, vmulq_f32); }
INLINE vf vf_div(vf a, vf b) { BINARY(vf, vdivq_f32); }
INLINE vf vf_sqrt(vf a) { UNARY(vf, vsqrtq_f32); }
INLINE vi vf_less(vf a, vf b) { MASK(vcltq_f32); }

INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

INLINE vf vf_fnma(vf a, vf b, vf c) {
    return (vf){vfmsq_f32(c.low, a.low, b.low), vfmsq_f32(c.high, a.high, b.high)};
}

INLINE vf vf_select(vi mask, vf yes, vf no) {
    return (vf){vbslq_f32(UNSIGNED(mask.low), yes.low, no.low),
                vbslq_f32(UNSIGNED(mask.high), yes.high, no.high)};
}

/* Not FMIN and FMAX, which choose between zeros of opposite signs otherwise than x86 does. */
INLINE vf vf_min(vf a, vf b) { return vf_select(vf_less(a, b), a, b); }
INLINE vf vf_max(vf a, vf b) { return vf_select(vf_less(b, a), a, b); }

#define UNSIGNED_BINARY(operation)                                \
    return (vi) {                                                 \
        SIGNED(operation(UNSIGNED(a.low), UNSIGNED(b.low))),      \
            SIGNED(operation(UNSIGNED(a.high), UNSIGNED(b.high))) \
    }

INLINE vi vi_add(vi a, vi b) { UNSIGNED_BINARY(vaddq_u32); }
INLINE vi vi_sub(vi a, vi b) { UNSIGNED_BINARY(vsubq_u32); }
INLINE vi vi_max_unsigned(vi a, vi b) { UNSIGNED_BINARY(vmaxq_u32); }
INLINE vi vi_and(vi a, vi b) { BINARY(vi, vandq_s32); }
INLINE vi vi_or(vi a, vi b) { BINARY(vi, vorrq_s32); }
INLINE vi vi_xor(vi a, vi b) { BINARY(vi, veorq_s32); }
INLINE vi vi_min(vi a, vi b) { BINARY(vi, vminq_s32); }
INLINE vi vi_max(vi a, vi b) { BINARY(vi, vmaxq_s32); }
INLINE vi vi_greater(vi a, vi b) { MASK(vcgtq_s32); }
INLINE vi vi_equal(vi a, vi b) { MASK(vceqq_s32); }

INLINE vi vi_shift_left(vi a, int bits) {
    const int32x4_t count = vdupq_n_s32(bits);
    return (vi){SIGNED(vshlq_u32(UNSIGNED(a.low), count)), SIGNED(vshlq_u32(UNSIGNED(a.high), count))};
}

INLINE vi vi_shift_right(vi a, int bits) { return vi_shift_left(a, -bits); }

INLINE unsigned vi_mask_bits(vi mask) {
    static const int32_t bits[LANES] = {1, 2, 4, 8, 16, 32, 64, 128};
    const int32x4_t low = vandq_s32(mask.low, vld1q_s32(bits)),
                    high = vandq_s32(mask.high, vld1q_s32(bits + 4));
    return (unsigned)vaddvq_s32(vorrq_s32(low, high));
}

INLINE int32x4_t lookup_four(int8x16_t table, int32x4_t index) {
    const int32x4_t entries = vreinterpretq_s32_s8(vqtbl1q_s8(table, vreinterpretq_u8_s32(index)));
    return vshrq_n_s32(vshlq_n_s32(entries, 24), 24);
}

INLINE vi vi_lookup(const int8_t table[16], vi index) {
    return (vi){lookup_four(vld1q_s8(table), index.low), lookup_four(vld1q_s8(table), index.high)};
}

INLINE vf vf_swap_halves(vf a) { return (vf){a.high, a.low}; }
INLINE vf vf_swap_pairs(vf a) { return (vf){vextq_f32(a.low, a.low, 2), vextq_f32(a.high, a.high, 2)}; }
INLINE vf vf_swap_neighbours(vf a) { UNARY(vf, vrev64q_f32); }

INLINE void transpose_four(int32x4_t a, int32x4_t b, int32x4_t c, int32x4_t d, int32x4_t out[4]) {
    const int32x4_t low_ac = vzip1q_s32(a, c), high_ac = vzip2q_s32(a, c);
    const int32x4_t low_bd = vzip1q_s32(b, d), high_bd = vzip2q_s32(b, d);
    out[0] = vzip1q_s32(low_ac, low_bd);
    out[1] = vzip2q_s32(low_ac, low_bd);
    out[2] = vzip1q_s32(high_ac, high_bd);
    out[3] = vzip2q_s32(high_ac, high_bd);
}

INLINE void vi_transpose(vi rows[LANES]) {
    int32x4_t lows[LANES], highs[LANES];
    transpose_four(rows[0].low, rows[1].low, rows[2].low, rows[3].low, lows);
    transpose_four(rows[0].high, rows[1].high, rows[2].high, rows[3].high, lows + 4);
    transpose_four(rows[4].low, rows[5].low, rows[6].low, rows[7].low, highs);
    transpose_four(rows[4].high, rows[5].high, rows[6].high, rows[7].high, highs + 4);
    for (int i = 0; i < LANES; i++) rows[i] = (vi){lows[i], highs[i]};
}

INLINE void vi_gather_fours(const char *table, const int32_t offsets[LANES], vi columns[4]) {
    int32x4_t rows[LANES], lows[4], highs[4];
    for (int i = 0; i < LANES; i++)
        rows[i] = vreinterpretq_s32_u8(vld1q_u8((const uint8_t *)table + offsets[i]));
    transpose_four(rows[0], rows[1], rows[2], rows[3], lows);
    transpose_four(rows[4], rows[5], rows[6], rows[7], highs);
    for (int i = 0; i < 4; i++) columns[i] = (vi){lows[i], highs[i]};
}

INLINE vi vi_load_i8(const int8_t *from) {
    const int16x8_t words = vmovl_s8(vld1_s8(from));
    return (vi){vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words)};
}

INLINE vf vf_load_f16(const void *from) {
    const float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8(from));
    return (vf){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

INLINE vf vf_load_bf16(const void *from) {
    const uint16x8_t words = vreinterpretq_u16_u8(vld1q_u8(from));
    return (vf){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(words), 16)),
                vreinterpretq_f32_u32(vshll_high_n_u16(words, 16))};
}

INLINE void vf_store_f16(void *to, vf a) {
    vst1q_u8(to, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(a.low), a.high)));
}

INLINE int16x8_t low_words(vi a) {
    return vuzp1q_s16(vreinterpretq_s16_s32(a.low), vreinterpretq_s16_s32(a.high));
}
INLINE void vi_store_u16(void *to, vi a) { vst1q_u8(to, vreinterpretq_u8_s16(low_words(a))); }

INLINE void vi_store_u8x2(void *to, vi a, vi b) {
    vst1q_u8(to, vuzp1q_u8(vreinterpretq_u8_s16(low_words(a)), vreinterpretq_u8_s16(low_words(b))));
}

INLINE void vi_store_i8x4(void *to, vi a, vi b, vi c, vi d) {
    vi_store_u8x2(to, a, b);
    vi_store_u8x2((char *)to + 2 * LANES, c, d);
}

#undef UNARY
#undef BINARY
#undef UNSIGNED_BINARY
#undef UNSIGNED
#undef SIGNED
#undef MASK
