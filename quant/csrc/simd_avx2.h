/* The vector operations on AVX2 with FMA and F16C. simd_portable.h says what each one does. */
#include <immintrin.h>

typedef __m256 vf;
typedef __m256i vi;

INLINE vf vf_set(float a) { return _mm256_set1_ps(a); }
INLINE vi vi_set(int32_t a) { return _mm256_set1_epi32(a); }
INLINE float vf_first(vf a) { return _mm_cvtss_f32(_mm256_castps256_ps128(a)); }
INLINE vf vf_load(const void *from) { return _mm256_loadu_ps(from); }
INLINE void vf_store(void *to, vf a) { _mm256_storeu_ps(to, a); }
INLINE vi vf_bits(vf a) { return _mm256_castps_si256(a); }
INLINE vf vf_of_bits(vi a) { return _mm256_castsi256_ps(a); }
INLINE vf vf_of_int(vi a) { return _mm256_cvtepi32_ps(a); }
INLINE vi vf_truncate(vf a) { return _mm256_cvttps_epi32(a); }

INLINE vf vf_add(vf a, vf b) { return _mm256_add_ps(a, b); }
INLINE vf vf_sub(vf a, vf b) { return _mm256_sub_ps(a, b); }
INLINE vf vf_mul(vf a, vf b) { return _mm256_mul_ps(a, b); }
INLINE vf vf_div(vf a, vf b) { return _mm256_div_ps(a, b); }
INLINE vf vf_sqrt(vf a) { return _mm256_sqrt_ps(a); }
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_fnma(vf a, vf b, vf c) { return _mm256_fnmadd_ps(a, b, c); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vi vf_less(vf a, vf b) { return vf_bits(_mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
INLINE vf vf_select(vi mask, vf yes, vf no) { return _mm256_blendv_ps(no, yes, vf_of_bits(mask)); }

INLINE vi vi_add(vi a, vi b) { return _mm256_add_epi32(a, b); }
INLINE vi vi_sub(vi a, vi b) { return _mm256_sub_epi32(a, b); }
INLINE vi vi_and(vi a, vi b) { return _mm256_and_si256(a, b); }
INLINE vi vi_or(vi a, vi b) { return _mm256_or_si256(a, b); }
INLINE vi vi_xor(vi a, vi b) { return _mm256_xor_si256(a, b); }
INLINE vi vi_shift_left(vi a, int bits) { return _mm256_slli_epi32(a, bits); }
INLINE vi vi_shift_right(vi a, int bits) { return _mm256_srli_epi32(a, bits); }
INLINE vi vi_min(vi a, vi b) { return _mm256_min_epi32(a, b); }
INLINE vi vi_max(vi a, vi b) { return _mm256_max_epi32(a, b); }
INLINE vi vi_greater(vi a, vi b) { return _mm256_cmpgt_epi32(a, b); }
INLINE vi vi_equal(vi a, vi b) { return _mm256_cmpeq_epi32(a, b); }
INLINE vi vi_max_unsigned(vi a, vi b) { return _mm256_max_epu32(a, b); }
INLINE unsigned vi_mask_bits(vi mask) { return (unsigned)_mm256_movemask_ps(vf_of_bits(mask)); }

INLINE __m128i load_16_bytes(const void *from) { return _mm_loadu_si128(from); }
INLINE __m128i low_half(vi a) { return _mm256_castsi256_si128(a); }
INLINE __m128i high_half(vi a) { return _mm256_extracti128_si256(a, 1); }

INLINE vi vi_lookup(const int8_t table[16], vi index) {
    const vi entries = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(table)), index);
    return _mm256_srai_epi32(_mm256_slli_epi32(entries, 24), 24);
}

INLINE vf vf_swap_halves(vf a) { return _mm256_permute2f128_ps(a, a, 1); }
INLINE vf vf_swap_pairs(vf a) { return _mm256_shuffle_ps(a, a, 0x4e); }
INLINE vf vf_swap_neighbours(vf a) { return _mm256_shuffle_ps(a, a, 0xb1); }

INLINE void transpose_each_half(const vi rows[4], vi out[4]) {
    const vi low01 = _mm256_unpacklo_epi32(rows[0], rows[1]),
             high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const vi low23 = _mm256_unpacklo_epi32(rows[2], rows[3]),
             high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    out[0] = _mm256_unpacklo_epi64(low01, low23);
    out[1] = _mm256_unpackhi_epi64(low01, low23);
    out[2] = _mm256_unpacklo_epi64(high01, high23);
    out[3] = _mm256_unpackhi_epi64(high01, high23);
}

INLINE void vi_transpose(vi rows[LANES]) {
    vi top[4], bottom[4];
    transpose_each_half(rows, top);
    transpose_each_half(rows + 4, bottom);
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_inserti128_si256(top[i], low_half(bottom[i]), 1);
        rows[i + 4] = _mm256_permute2x128_si256(top[i], bottom[i], 0x31);
    }
}

INLINE void vi_gather_fours(const char *table, const int32_t offsets[LANES], vi columns[4]) {
    vi rows[4];
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load_16_bytes(table + offsets[i])),
                                          load_16_bytes(table + offsets[i + 4]), 1);
    }
    transpose_each_half(rows, columns);
}

INLINE vi vi_load_i8(const int8_t *from) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)); }
INLINE vf vf_load_f16(const void *from) { return _mm256_cvtph_ps(load_16_bytes(from)); }

INLINE vf vf_load_bf16(const void *from) {
    /* A broadcast costs nothing beyond its load, which leaves one shuffle to widen and shift. */
    const vi places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1,
                                        0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return vf_of_bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(from)), places));
}

INLINE void vf_store_f16(void *to, vf a) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void vi_store_u16(void *to, vi a) {
    _mm_storeu_si128(to, _mm_packus_epi32(low_half(a), high_half(a)));
}

INLINE void vi_store_u8x2(void *to, vi a, vi b) {
    const vi words = _mm256_packs_epi32(a, b);
    _mm_storeu_si128(to, _mm_shuffle_epi32(_mm_packus_epi16(low_half(words), high_half(words)), 0xd8));
}

INLINE void vi_store_i8x4(void *to, vi a, vi b, vi c, vi d) {
    const vi bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
