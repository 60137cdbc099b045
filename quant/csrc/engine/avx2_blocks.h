/* Loads from the three quantized layouts, shared by the AVX2 kernels. */
#ifndef ENGINE_AVX2_BLOCKS_H
#define ENGINE_AVX2_BLOCKS_H

#define SIMD_AVX2
#include "simd.h"

#include "hints.h"
#include "kernels.h"

#if defined(_MSC_VER) && !defined(__clang__)
#define AVX2
#define KEEP_IN_REGISTER(vector) (void)0
#else
#define AVX2 __attribute__((target("avx2,fma,f16c")))
/* Otherwise the compiler reorders a chain of integer adds into a tree, and spills it. */
#define KEEP_IN_REGISTER(vector) __asm__("" : "+x"(vector))
#endif

/* Two blocks, one in each 128-bit lane: their values 0 to 15, and 16 to 31. q4_0's are unsigned, 8 too high. */
typedef struct {
    __m256i low, high;
} block_pair;

INLINE size_t block_stride(weight_type type) {
    return type == WEIGHTS_Q8_0 ? Q8_0_BYTES : type == WEIGHTS_Q4_0 ? Q4_0_BYTES : MERGED_BYTES;
}

/* Where a row's first block starts. Two rows of q8align share their blocks. */
INLINE const uint8_t *row_start(weight_type type, const matrix *weights, size_t row) {
    return weights->data + (type == WEIGHTS_Q8ALIGN ? row / 2 : row) * (weights->cols / BLOCK) * block_stride(type);
}

INLINE __m256i load_lanes(const uint8_t *first, const uint8_t *second) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)first)),
                                   _mm_loadu_si128((const __m128i *)second), 1);
}

INLINE __m256i one_half(const uint8_t *first, const uint8_t *second, bool odd_row) {
    __m256i front = load_lanes(first, second), back = load_lanes(first + 16, second + 16);
    return odd_row ? _mm256_unpackhi_epi64(front, back) : _mm256_unpacklo_epi64(front, back);
}

INLINE block_pair load_blocks(weight_type type, const uint8_t *first, const uint8_t *second, bool odd_row) {
    if (type == WEIGHTS_Q8ALIGN)
        return (block_pair){one_half(first, second, odd_row), one_half(first + 32, second + 32, odd_row)};
    __m256i front = load_lanes(first + 2, second + 2), nibble = _mm256_set1_epi8(15);
    if (type == WEIGHTS_Q8_0) return (block_pair){front, load_lanes(first + 18, second + 18)};
    return (block_pair){_mm256_and_si256(front, nibble), _mm256_and_si256(_mm256_srli_epi16(front, 4), nibble)};
}

INLINE int16_t scale_bits(const uint8_t *block) {
    int16_t bits;
    memcpy(&bits, block, sizeof bits);
    return bits;
}

/* The f16 scales of eight blocks anywhere. */
INLINE __m256 gather_scales(const uint8_t *const *blocks, size_t offset) {
    return _mm256_cvtph_ps(_mm_setr_epi16(scale_bits(blocks[0] + offset), scale_bits(blocks[1] + offset),
                                          scale_bits(blocks[2] + offset), scale_bits(blocks[3] + offset),
                                          scale_bits(blocks[4] + offset), scale_bits(blocks[5] + offset),
                                          scale_bits(blocks[6] + offset), scale_bits(blocks[7] + offset)));
}

/* What a block of activations adds to an integer sum because q4_0's values are 8 too high. */
INLINE int32_t q4_0_excess(const uint8_t *codes) {
    __m256i raised = _mm256_xor_si256(_mm256_loadu_si256((const __m256i *)codes), _mm256_set1_epi8(-128));
    __m256i sums = _mm256_sad_epu8(raised, _mm256_setzero_si256());
    __m128i halves = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    return 8 * (_mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2) - 128 * BLOCK);
}

AVX2 void avx2_stage_rows(size_t cols, const batch *input);
AVX2 void avx2_multiply_rows(const matrix *weights, const batch *input, float *out, size_t out_stride);
AVX2 void avx2_stage_panels(weight_type type, size_t cols, const batch *input);
AVX2 void avx2_multiply_panels(const matrix *weights, const batch *input, float *out, size_t out_stride);

#endif
