/* For a few tokens, where memory is the limit: rows are read where they lie, with a block in each lane. */
#include "cpu.h"

#ifdef CPU_X86
#include "avx2_blocks.h"

#define TILE_TOKENS 3
#define PREFETCH_BYTES 512
/* Runs of rows that are read side by side: a core keeps more loads in flight on four than on one. */
#define STREAMS ROW_MULTIPLE

/* Eight blocks of one token, as load_blocks gives blocks i and i + 4. Missing blocks are zeros. */
typedef struct {
    block_pair values[4];
    __m256 scales;
    __m256i excess;
} token_group;

AVX2 void avx2_stage_rows(size_t cols, const batch *input) {
    size_t blocks = cols / BLOCK, groups = round_up(blocks, SUM_LANES) / SUM_LANES;
    for (size_t token = 0; token < input->count; token++) {
        token_group *staged = (token_group *)input->staged + token * groups;
        memset(staged + groups - 1, 0, sizeof *staged);
        for (size_t block = 0; block < blocks; block++) {
            token_group *group = staged + block / SUM_LANES;
            const uint8_t *codes = input->tokens[token] + block * BLOCK;
            size_t lane = block % SUM_LANES;
            int32_t excess = q4_0_excess(codes);
            memcpy((uint8_t *)&group->values[lane % 4].low + lane / 4 * 16, codes, 16);
            memcpy((uint8_t *)&group->values[lane % 4].high + lane / 4 * 16, codes + 16, 16);
            memcpy((uint8_t *)&group->scales + 4 * lane, token_scales(input->tokens[token], cols) + block, 4);
            memcpy((uint8_t *)&group->excess + 4 * lane, &excess, 4);
        }
    }
}

/* A load that starts i elements before block i's scale has that scale in lane i, so blends gather them. */
INLINE __m256 eight_half_scales(const uint8_t *blocks, size_t stride) {
#define SHIFTED(i) _mm_loadu_si128((const __m128i *)(blocks + (i) * (stride - 2)))
#define TWO(i) _mm_blend_epi16(SHIFTED(i), SHIFTED((i) + 1), 2 << (i))
    __m128i front = _mm_blend_epi32(TWO(0), TWO(2), 2), back = _mm_blend_epi32(TWO(4), TWO(6), 8);
    return _mm256_cvtph_ps(_mm_blend_epi32(front, back, 12));
#undef TWO
#undef SHIFTED
}

INLINE __m256 eight_float_scales(const float *scales) {
#define SHIFTED(i) _mm256_loadu_ps(scales + (i) * (MERGED_SCALES - 1))
#define TWO(i) _mm256_blend_ps(SHIFTED(i), SHIFTED((i) + 1), 2 << (i))
    return _mm256_blend_ps(_mm256_blend_ps(TWO(0), TWO(2), 0x0c), _mm256_blend_ps(TWO(4), TWO(6), 0xc0), 0xf0);
#undef TWO
#undef SHIFTED
}

/* Four partial sums for each of two blocks. */
INLINE __m256i partial_sums(weight_type type, block_pair w, const block_pair *a) {
    __m256i ones = _mm256_set1_epi16(1);
    if (type == WEIGHTS_Q4_0) {
        __m256i low = _mm256_maddubs_epi16(w.low, a->low), high = _mm256_maddubs_epi16(w.high, a->high);
        return _mm256_madd_epi16(_mm256_add_epi16(low, high), ones);
    }
    /* The sign moves to the activation, which is never -128 as a weight may be. */
    __m256i low = _mm256_maddubs_epi16(_mm256_abs_epi8(w.low), _mm256_sign_epi8(a->low, w.low));
    __m256i high = _mm256_maddubs_epi16(_mm256_abs_epi8(w.high), _mm256_sign_epi8(a->high, w.high));
    return _mm256_add_epi32(_mm256_madd_epi16(low, ones), _mm256_madd_epi16(high, ones));
}

INLINE __m256i add_neighbours(weight_type type, __m256i a, __m256i b) {
    /* Half a block of q4_0 sums to at most 16 * 15 * 127, which fits 16 bits. */
    if (type == WEIGHTS_Q4_0) return _mm256_madd_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(1));
    __m256 x = _mm256_castsi256_ps(a), y = _mm256_castsi256_ps(b);
    return _mm256_add_epi32(_mm256_castps_si256(_mm256_shuffle_ps(x, y, 0x88)),
                            _mm256_castps_si256(_mm256_shuffle_ps(x, y, 0xdd)));
}

/* Past the row's last block, that block is read again and meets zeros. */
INLINE void add_group(weight_type type, size_t tokens, bool odd_row, const uint8_t *data, const float *scales,
                             size_t present, const token_group *input, size_t groups, __m256 *lanes) {
    const uint8_t *blocks[SUM_LANES];
    UNROLL for (size_t i = 0; i < SUM_LANES; i++) blocks[i] = data + smaller(i, present - 1) * block_stride(type);
    __m256 scale;
    if (type != WEIGHTS_Q8ALIGN) {
        scale = present == SUM_LANES ? eight_half_scales(data, block_stride(type)) : gather_scales(blocks, 0);
    } else if (present == SUM_LANES) {
        scale = eight_float_scales(scales);
    } else {
#define AT(i) scales[smaller(i, present - 1) * MERGED_SCALES]
        scale = _mm256_setr_ps(AT(0), AT(1), AT(2), AT(3), AT(4), AT(5), AT(6), 0);
#undef AT
    }
    __m256i halves[TILE_TOKENS][2];
    UNROLL for (size_t half = 0; half < 2; half++) {
        block_pair first = load_blocks(type, blocks[2 * half], blocks[2 * half + 4], odd_row);
        block_pair second = load_blocks(type, blocks[2 * half + 1], blocks[2 * half + 5], odd_row);
        UNROLL for (size_t t = 0; t < tokens; t++) {
            const block_pair *values = input[t * groups].values + 2 * half;
            halves[t][half] =
                add_neighbours(type, partial_sums(type, first, values), partial_sums(type, second, values + 1));
        }
    }
    UNROLL for (size_t t = 0; t < tokens; t++) {
        __m256i sums = add_neighbours(type, halves[t][0], halves[t][1]);
        if (type == WEIGHTS_Q4_0) sums = _mm256_sub_epi32(sums, input[t * groups].excess);
        __m256 both = _mm256_mul_ps(scale, input[t * groups].scales);
        lanes[t] = _mm256_add_ps(lanes[t], _mm256_mul_ps(_mm256_cvtepi32_ps(sums), both));
    }
}

/* Adds a group of one row, or of both rows of a q8align pair, and fetches what follows it. */
INLINE void add_line(weight_type type, size_t tokens, const matrix *weights, size_t line, size_t block, size_t present,
                     const token_group *input, size_t groups, __m256 (*lanes)[TILE_TOKENS]) {
    size_t index = line * (weights->cols / BLOCK) + block;
    const uint8_t *data = weights->data + index * block_stride(type);
    UNROLL for (size_t at = 0; at < SUM_LANES * block_stride(type); at += 64)
        prefetch((uintptr_t)data + PREFETCH_BYTES + at);
    if (type != WEIGHTS_Q8ALIGN) {
        add_group(type, tokens, false, data, NULL, present, input, groups, lanes[0]);
        return;
    }
    const float *scales = weights->scales + index * MERGED_SCALES;
    prefetch((uintptr_t)scales + PREFETCH_BYTES / 2);
    prefetch((uintptr_t)scales + PREFETCH_BYTES / 2 + 64);
    add_group(type, tokens, false, data, scales, present, input, groups, lanes[0]);
    add_group(type, tokens, true, data, scales + 1, present, input, groups, lanes[1]);
}

INLINE void all_rows(weight_type type, size_t tokens, const matrix *weights, const token_group *input, float *out,
                     size_t out_stride) {
    const matrix local = *weights; /* stores to `out` cannot change a copy */
    size_t rows_per_line = type == WEIGHTS_Q8ALIGN ? 2 : 1, streams = STREAMS / rows_per_line;
    size_t length = local.rows / STREAMS, blocks = local.cols / BLOCK, groups = round_up(blocks, SUM_LANES) / SUM_LANES;
    for (size_t line = 0; line < length; line++) {
        __m256 lanes[STREAMS][TILE_TOKENS];
        for (size_t row = 0; row < STREAMS; row++)
            UNROLL for (size_t t = 0; t < tokens; t++) lanes[row][t] = _mm256_setzero_ps();
        for (size_t group = 0, block = 0; group < groups; group++, block += SUM_LANES) {
            NO_UNROLL for (size_t stream = 0; stream < streams; stream++) {
                size_t at = stream * length + line, left = blocks - block;
                __m256(*into)[TILE_TOKENS] = lanes + stream * rows_per_line;
                if (left >= SUM_LANES)
                    add_line(type, tokens, &local, at, block, SUM_LANES, input + group, groups, into);
                else
                    add_line(type, tokens, &local, at, block, left, input + group, groups, into);
            }
        }
        for (size_t i = 0; i < STREAMS; i++) {
            size_t row = (i / rows_per_line * length + line) * rows_per_line + i % rows_per_line;
            UNROLL for (size_t t = 0; t < tokens; t++) {
                float parts[SUM_LANES];
                _mm256_storeu_ps(parts, lanes[i][t]);
                out[t * out_stride + row] = sum_lanes(parts);
            }
        }
    }
}

INLINE void all_tokens(weight_type type, const matrix *weights, const batch *input, float *out,
                              size_t out_stride) {
    size_t groups = round_up(weights->cols / BLOCK, SUM_LANES) / SUM_LANES;
    for (size_t token = 0, tokens; token < input->count; token += tokens) {
        const token_group *staged = (const token_group *)input->staged + token * groups;
        tokens = smaller(TILE_TOKENS, input->count - token);
        if (tokens == 1) all_rows(type, 1, weights, staged, out + token * out_stride, out_stride);
        if (tokens == 2) all_rows(type, 2, weights, staged, out + token * out_stride, out_stride);
        if (tokens == 3) all_rows(type, 3, weights, staged, out + token * out_stride, out_stride);
    }
}

AVX2 void avx2_multiply_rows(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    if (weights->type == WEIGHTS_Q8_0) all_tokens(WEIGHTS_Q8_0, weights, input, out, out_stride);
    if (weights->type == WEIGHTS_Q4_0) all_tokens(WEIGHTS_Q4_0, weights, input, out, out_stride);
    if (weights->type == WEIGHTS_Q8ALIGN) all_tokens(WEIGHTS_Q8ALIGN, weights, input, out, out_stride);
}
#endif
