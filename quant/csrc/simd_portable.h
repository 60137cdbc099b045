/* The vector operations in plain C: the fallback, and the definition of what the other paths compute. */

typedef struct {
    float lane[LANES];
} vf;
typedef struct {
    int32_t lane[LANES];
} vi;

#define EACH_LANE(type, value)                              \
    type result;                                            \
    for (int i = 0; i < LANES; i++) result.lane[i] = value; \
    return result

INLINE vf vf_set(float a) { EACH_LANE(vf, a); }
INLINE vi vi_set(int32_t a) { EACH_LANE(vi, a); }
INLINE float vf_first(vf a) { return a.lane[0]; }

INLINE vf vf_load(const void *from) {
    vf result;
    memcpy(&result, from, sizeof result);
    return result;
}

INLINE void vf_store(void *to, vf a) { memcpy(to, &a, sizeof a); }
INLINE vi vf_bits(vf a) { EACH_LANE(vi, (int32_t)bits_of_float(a.lane[i])); }
INLINE vf vf_of_bits(vi a) { EACH_LANE(vf, float_of_bits((uint32_t)a.lane[i])); }
INLINE vf vf_of_int(vi a) { EACH_LANE(vf, (float)a.lane[i]); }
/* Towards zero. The result means nothing beyond an integer's range. */
INLINE vi vf_truncate(vf a) { EACH_LANE(vi, fabsf(a.lane[i]) < 0x1p31f ? (int32_t)a.lane[i] : 0); }

INLINE vf vf_add(vf a, vf b) { EACH_LANE(vf, a.lane[i] + b.lane[i]); }
INLINE vf vf_sub(vf a, vf b) { EACH_LANE(vf, a.lane[i] - b.lane[i]); }
INLINE vf vf_mul(vf a, vf b) { EACH_LANE(vf, a.lane[i] * b.lane[i]); }
INLINE vf vf_div(vf a, vf b) { EACH_LANE(vf, a.lane[i] / b.lane[i]); }
INLINE vf vf_sqrt(vf a) { EACH_LANE(vf, sqrtf(a.lane[i])); }
/* a * b + c, and c - a * b, each rounded once. */
INLINE vf vf_fma(vf a, vf b, vf c) { EACH_LANE(vf, fmaf(a.lane[i], b.lane[i], c.lane[i])); }
INLINE vf vf_fnma(vf a, vf b, vf c) { EACH_LANE(vf, fmaf(-a.lane[i], b.lane[i], c.lane[i])); }
INLINE vf vf_min(vf a, vf b) { EACH_LANE(vf, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vf vf_max(vf a, vf b) { EACH_LANE(vf, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vi vf_less(vf a, vf b) { EACH_LANE(vi, -(a.lane[i] < b.lane[i])); }
INLINE vf vf_select(vi mask, vf yes, vf no) { EACH_LANE(vf, mask.lane[i] ? yes.lane[i] : no.lane[i]); }

INLINE vi vi_add(vi a, vi b) { EACH_LANE(vi, (int32_t)((uint32_t)a.lane[i] + (uint32_t)b.lane[i])); }
INLINE vi vi_sub(vi a, vi b) { EACH_LANE(vi, (int32_t)((uint32_t)a.lane[i] - (uint32_t)b.lane[i])); }
INLINE vi vi_and(vi a, vi b) { EACH_LANE(vi, a.lane[i] & b.lane[i]); }
INLINE vi vi_or(vi a, vi b) { EACH_LANE(vi, a.lane[i] | b.lane[i]); }
INLINE vi vi_xor(vi a, vi b) { EACH_LANE(vi, a.lane[i] ^ b.lane[i]); }
INLINE vi vi_shift_left(vi a, int bits) { EACH_LANE(vi, (int32_t)((uint32_t)a.lane[i] << bits)); }
/* Fills with zeros. */
INLINE vi vi_shift_right(vi a, int bits) { EACH_LANE(vi, (int32_t)((uint32_t)a.lane[i] >> bits)); }
INLINE vi vi_min(vi a, vi b) { EACH_LANE(vi, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vi vi_max(vi a, vi b) { EACH_LANE(vi, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vi vi_greater(vi a, vi b) { EACH_LANE(vi, -(a.lane[i] > b.lane[i])); }
INLINE vi vi_equal(vi a, vi b) { EACH_LANE(vi, -(a.lane[i] == b.lane[i])); }

INLINE vi vi_max_unsigned(vi a, vi b) {
    EACH_LANE(vi, (uint32_t)a.lane[i] > (uint32_t)b.lane[i] ? a.lane[i] : b.lane[i]);
}

/* Bit i is set where lane i of the mask is. */
INLINE unsigned vi_mask_bits(vi mask) {
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= (unsigned)(mask.lane[i] < 0) << i;
    return bits;
}

/* Each index is from 0 to 15. */
INLINE vi vi_lookup(const int8_t table[16], vi index) { EACH_LANE(vi, table[index.lane[i]]); }

INLINE vf vf_swap_halves(vf a) { EACH_LANE(vf, a.lane[i ^ 4]); }
INLINE vf vf_swap_pairs(vf a) { EACH_LANE(vf, a.lane[i ^ 2]); }
INLINE vf vf_swap_neighbours(vf a) { EACH_LANE(vf, a.lane[i ^ 1]); }

INLINE void vi_transpose(vi rows[LANES]) {
    for (int i = 0; i < LANES; i++) {
        for (int j = 0; j < i; j++) {
            const int32_t below = rows[i].lane[j];
            rows[i].lane[j] = rows[j].lane[i];
            rows[j].lane[i] = below;
        }
    }
}

/* Lane i of columns[j] gets the j-th of the four integers that lie offsets[i] bytes into the table. */
INLINE void vi_gather_fours(const char *table, const int32_t offsets[LANES], vi columns[4]) {
    for (int i = 0; i < LANES; i++) {
        for (int j = 0; j < 4; j++) memcpy(&columns[j].lane[i], table + offsets[i] + 4 * j, 4);
    }
}

INLINE vi vi_load_i8(const int8_t *from) { EACH_LANE(vi, from[i]); }
INLINE vi vi_load_u16(const void *from) { EACH_LANE(vi, load_u16((const char *)from + 2 * i)); }
INLINE vf vf_load_f16(const void *from) {
    EACH_LANE(vf, float_of_half(load_u16((const char *)from + 2 * i)));
}
INLINE vf vf_load_bf16(const void *from) { return vf_of_bits(vi_shift_left(vi_load_u16(from), 16)); }

INLINE void vf_store_f16(void *to, vf a) {
    for (int i = 0; i < LANES; i++) store_u16((char *)to + 2 * i, half_of_float(a.lane[i]));
}

/* The narrowing stores take lanes that fit the narrow type, and write the vectors one after another. */
INLINE void vi_store_u16(void *to, vi a) {
    for (int i = 0; i < LANES; i++) store_u16((char *)to + 2 * i, (uint16_t)a.lane[i]);
}

INLINE void vi_store_u8x2(void *to, vi a, vi b) {
    uint8_t *bytes = to;
    for (int i = 0; i < LANES; i++) {
        bytes[i] = (uint8_t)a.lane[i];
        bytes[LANES + i] = (uint8_t)b.lane[i];
    }
}

INLINE void vi_store_i8x4(void *to, vi a, vi b, vi c, vi d) {
    vi_store_u8x2(to, a, b);
    vi_store_u8x2((char *)to + 2 * LANES, c, d);
}

#undef EACH_LANE
