/* The byte layout of each block type, written from and read into one plain form. Include simd.h first. */
#ifndef GGUFSMITH_BLOCKS_H
#define GGUFSMITH_BLOCKS_H

/* Numbered as in ggml. */
enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ4_NL = 20,
    TYPE_IQ4_XS = 23,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
    TYPE_Q2_0 = 42,
};

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t MXFP4_LEVELS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* What a block holds beside its codes. Weight i of sub-block s is
 * d * scales[s] * level(codes[i]) - dmin * mins[s], where a code counts up from the type's lowest level.
 * A block of 32 or 64 has only d and dmin. */
typedef struct {
    uint16_t d, dmin;
    int8_t scales[16], mins[16];
} SuperScales;

/* Every bit plane of every type is made of these: `fields` runs of `run` codes share `run` bytes, the first
 * run in the lowest bits. A plane takes the 8 / fields bits of each code that start at bit `shift`. */
INLINE void put_plane(uint8_t *restrict bytes, const uint8_t *restrict codes, int run, int fields,
                      int shift) {
    const int width = 8 / fields;
    const uint64_t mask = 0x0101010101010101u * ((1u << width) - 1);
    for (int i = 0; i < run; i += 8) {
        uint64_t merged = 0, eight;
        for (int field = 0; field < fields; field++) {
            memcpy(&eight, codes + field * run + i, 8);
            merged |= ((eight >> shift) & mask) << (field * width);
        }
        memcpy(bytes + i, &merged, 8);
    }
}

/* The plane at bit 0 sets the codes, and later ones add their bits. */
INLINE void get_plane(const uint8_t *restrict bytes, uint8_t *restrict codes, int run, int fields,
                      int shift) {
    const int width = 8 / fields;
    for (int field = 0; field < fields; field++) {
        for (int i = 0; i < run; i++) {
            const uint8_t bits = (uint8_t)(((bytes[i] >> (field * width)) & ((1 << width) - 1)) << shift);
            codes[field * run + i] = shift ? codes[field * run + i] | bits : bits;
        }
    }
}

/* The fifth bits of q5_0 and q5_1: code i's is bit i of four bytes. Multiplying gathers eight. */
INLINE void put_fifth_bits(uint8_t *bytes, const uint8_t *codes) {
    for (int i = 0; i < 4; i++) {
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, 8);
        bytes[i] = (uint8_t)((((eight >> 4) & 0x0101010101010101u) * 0x0102040810204080u) >> 56);
    }
}

/* q4_0, q4_1, q5_0, q5_1 and iq4_nl: d, then an offset or not, then fifth bits or not, then a 4-bit plane. */
INLINE int small_fifth_bits_at(int has_offset) { return has_offset ? 4 : 2; }
INLINE int small_plane_at(int bits, int has_offset) {
    return small_fifth_bits_at(has_offset) + (bits == 5 ? 4 : 0);
}

INLINE void put_small(uint8_t *block, uint16_t d, uint16_t offset, const uint8_t *codes, int bits,
                      int has_offset) {
    store_u16(block, d);
    if (has_offset) store_u16(block + 2, offset);
    if (bits == 5) put_fifth_bits(block + small_fifth_bits_at(has_offset), codes);
    put_plane(block + small_plane_at(bits, has_offset), codes, 16, 2, 0);
}

/* Their offset is added, so it is dmin with the other sign. */
#define SMALL_LAYOUT(name, bits, has_offset)                                             \
    INLINE void put_##name(uint8_t *block, const SuperScales *s, const uint8_t *codes) { \
        put_small(block, s->d, s->dmin ^ 0x8000, codes, bits, has_offset);               \
    }

SMALL_LAYOUT(q4_0, 4, 0)
SMALL_LAYOUT(q4_1, 4, 1)
SMALL_LAYOUT(q5_0, 5, 0)
SMALL_LAYOUT(q5_1, 5, 1)
SMALL_LAYOUT(iq4_nl, 4, 0)

/* q8_0: d, then the levels themselves. */
INLINE void put_q8_0(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    store_u16(block, s->d);
    for (int i = 0; i < 32; i++) block[2 + i] = (uint8_t)(codes[i] - 127);
}

/* q2_0: d, then four neighbouring codes to a byte. */
INLINE void put_q2_0(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    store_u16(block, s->d);
    for (int i = 0; i < 16; i++, codes += 4)
        block[2 + i] = (uint8_t)(codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6);
}

/* q2_k: 16 bytes of 4-bit scale and min, two 2-bit planes of 128 codes, d, dmin. */
INLINE void put_q2_k(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    for (int i = 0; i < 16; i++) block[i] = (uint8_t)(s->scales[i] | s->mins[i] << 4);
    for (int half = 0; half < 2; half++) put_plane(block + 16 + 32 * half, codes + 128 * half, 32, 4, 0);
    store_u16(block + 80, s->d);
    store_u16(block + 82, s->dmin);
}

INLINE void get_q2_k(const uint8_t *block, SuperScales *s, uint8_t *codes) {
    for (int i = 0; i < 16; i++) {
        s->scales[i] = block[i] & 15;
        s->mins[i] = block[i] >> 4;
    }
    for (int half = 0; half < 2; half++) get_plane(block + 16 + 32 * half, codes + 128 * half, 32, 4, 0);
    s->d = load_u16(block + 80);
    s->dmin = load_u16(block + 82);
}

/* q3_k: third bits, two 2-bit planes, 16 scales of 6 bits that count from -32, d. */
INLINE void put_q3_k(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    put_plane(block, codes, 32, 8, 2);
    for (int half = 0; half < 2; half++) put_plane(block + 32 + 32 * half, codes + 128 * half, 32, 4, 0);
    memset(block + 96, 0, 12);
    for (int i = 0; i < 16; i++) {
        const int scale = s->scales[i] + 32;
        block[96 + i % 8] |= (uint8_t)((scale & 15) << (i / 8 * 4));
        block[104 + i % 4] |= (uint8_t)((scale >> 4) << (i / 4 * 2));
    }
    store_u16(block + 108, s->d);
}

INLINE void get_q3_k(const uint8_t *block, SuperScales *s, uint8_t *codes) {
    for (int half = 0; half < 2; half++) get_plane(block + 32 + 32 * half, codes + 128 * half, 32, 4, 0);
    get_plane(block, codes, 32, 8, 2);
    uint8_t scales[16];
    get_plane(block + 96, scales, 8, 2, 0);
    get_plane(block + 104, scales, 4, 4, 4);
    for (int i = 0; i < 16; i++) s->scales[i] = (int8_t)(scales[i] - 32);
    s->d = load_u16(block + 108);
}

/* q4_k and q5_k start alike: d, dmin, and eight 6-bit scales and mins. The first four of each have a byte
 * apiece, whose two spare bits top up the last four, which share four bytes. */
INLINE void put_six_bit_scales(uint8_t *block, const SuperScales *s) {
    store_u16(block, s->d);
    store_u16(block + 2, s->dmin);
    for (int i = 0; i < 4; i++) {
        block[4 + i] = (uint8_t)(s->scales[i] | (s->scales[i + 4] >> 4) << 6);
        block[8 + i] = (uint8_t)(s->mins[i] | (s->mins[i + 4] >> 4) << 6);
        block[12 + i] = (uint8_t)((s->scales[i + 4] & 15) | (s->mins[i + 4] & 15) << 4);
    }
}

INLINE void get_six_bit_scales(const uint8_t *block, SuperScales *s) {
    uint32_t words[3];
    memcpy(words, block + 4, sizeof words);
    for (int which = 0; which < 2; which++) {
        const uint32_t last = ((words[2] >> (4 * which)) & 0x0f0f0f0f) | ((words[which] >> 2) & 0x30303030);
        const uint64_t eight = (words[which] & 0x3f3f3f3f) | (uint64_t)last << 32;
        memcpy(which ? s->mins : s->scales, &eight, 8);
    }
    s->d = load_u16(block);
    s->dmin = load_u16(block + 2);
}

INLINE void put_q4_k(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    put_six_bit_scales(block, s);
    for (int i = 0; i < 4; i++) put_plane(block + 16 + 32 * i, codes + 64 * i, 32, 2, 0);
}

INLINE void get_q4_k(const uint8_t *block, SuperScales *s, uint8_t *codes) {
    get_six_bit_scales(block, s);
    for (int i = 0; i < 4; i++) get_plane(block + 16 + 32 * i, codes + 64 * i, 32, 2, 0);
}

INLINE void put_q5_k(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    put_six_bit_scales(block, s);
    put_plane(block + 16, codes, 32, 8, 4);
    for (int i = 0; i < 4; i++) put_plane(block + 48 + 32 * i, codes + 64 * i, 32, 2, 0);
}

INLINE void get_q5_k(const uint8_t *block, SuperScales *s, uint8_t *codes) {
    get_six_bit_scales(block, s);
    for (int i = 0; i < 4; i++) get_plane(block + 48 + 32 * i, codes + 64 * i, 32, 2, 0);
    get_plane(block + 16, codes, 32, 8, 4);
}

/* q6_k: two 4-bit planes, two 2-bit planes, 16 signed scales, d. */
INLINE void put_q6_k(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    for (int half = 0; half < 2; half++) {
        put_plane(block + 64 * half, codes + 128 * half, 64, 2, 0);
        put_plane(block + 128 + 32 * half, codes + 128 * half, 32, 4, 4);
    }
    memcpy(block + 192, s->scales, 16);
    store_u16(block + 208, s->d);
}

INLINE void get_q6_k(const uint8_t *block, SuperScales *s, uint8_t *codes) {
    for (int half = 0; half < 2; half++) {
        get_plane(block + 64 * half, codes + 128 * half, 64, 2, 0);
        get_plane(block + 128 + 32 * half, codes + 128 * half, 32, 4, 4);
    }
    memcpy(s->scales, block + 192, 16);
    s->d = load_u16(block + 208);
}

/* iq4_xs: d, the top two and low four bits of eight scales that count from -32, a 4-bit plane for each. */
INLINE void put_iq4_xs(uint8_t *block, const SuperScales *s, const uint8_t *codes) {
    store_u16(block, s->d);
    memset(block + 2, 0, 6);
    for (int i = 0; i < 8; i++) {
        const int scale = s->scales[i] + 32;
        block[2 + i / 4] |= (uint8_t)((scale >> 4) << (i % 4 * 2));
        block[4 + i / 2] |= (uint8_t)((scale & 15) << (i % 2 * 4));
        put_plane(block + 8 + 16 * i, codes + 32 * i, 16, 2, 0);
    }
}

INLINE int iq4_xs_scale(const uint8_t *block, int i) {
    const int high = (block[2 + i / 4] >> (i % 4 * 2)) & 3, low = (block[4 + i / 2] >> (i % 2 * 4)) & 15;
    return (high << 4 | low) - 32;
}

/* mxfp4's scale is 2 ** (exponent - 127), and is halved here because MXFP4_LEVELS are doubled. */
INLINE float mxfp4_scale(uint8_t exponent) {
    return float_of_bits(exponent < 2 ? 0x00200000u << exponent : (uint32_t)(exponent - 1) << 23);
}

#endif
