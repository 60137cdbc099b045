/* For many tokens, where arithmetic is the limit. Sixteen rows are transposed into a panel with a row in each
   lane, so that sums never cross lanes. A panel holds the blocks of one partial sum, and so fits the L1 cache.
   8-bit weights are widened to 16 bits, which costs less than moving signs for every token. */
#include "cpu.h"

#ifdef CPU_X86
#include "avx2_blocks.h"

#define PANEL_ROWS 16
#define TILE_TOKENS 4

/* A step is the 32 bits that a row gives one multiply: four values of q4_0, or two widened ones. */
INLINE size_t steps_of(bool wide) { return wide ? 16 : 8; }

typedef struct {
    __m256 scales[2];
    __m256i steps[][2];
} panel_block;

/* One block of each token of a tile. */
typedef struct {
    float scales[TILE_TOKENS];
    int32_t excess[TILE_TOKENS];
    int32_t steps[]; /* by token, then step */
} tile_block;

INLINE size_t panel_block_bytes(bool wide) { return sizeof(panel_block) + steps_of(wide) * 64; }
INLINE size_t tile_block_bytes(bool wide) { return sizeof(tile_block) + steps_of(wide) * 4 * TILE_TOKENS; }

/* The panel comes first in the staged bytes, then tile blocks in the order in which they are used. */
INLINE size_t panel_bytes(size_t cols) {
    return round_up(cols / BLOCK, SUM_LANES) / SUM_LANES * panel_block_bytes(true);
}

INLINE __m256i even_bytes(__m256i x) { return _mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8); }
INLINE __m256i odd_bytes(__m256i x) { return _mm256_srai_epi16(x, 8); }

AVX2 void avx2_stage_panels(weight_type type, size_t cols, const batch *input) {
    bool wide = type != WEIGHTS_Q4_0;
    uint8_t *next = input->staged + panel_bytes(cols);
    for (size_t lane = 0; lane < SUM_LANES; lane++) {
        for (size_t first = 0; first < input->count; first += TILE_TOKENS) {
            for (size_t block = lane; block < cols / BLOCK; block += SUM_LANES, next += tile_block_bytes(wide)) {
                tile_block *staged = (tile_block *)next;
                for (size_t t = 0; t < smaller(TILE_TOKENS, input->count - first); t++) {
                    const uint8_t *token = input->tokens[first + t];
                    __m256i codes = _mm256_loadu_si256((const __m256i *)(token + block * BLOCK));
                    __m256i *steps = (__m256i *)(staged->steps + t * steps_of(wide));
                    staged->scales[t] = token_scales(token, cols)[block];
                    _mm256_store_si256(steps, wide ? even_bytes(codes) : codes);
                    if (wide) _mm256_store_si256(steps + 1, odd_bytes(codes));
                    else staged->excess[t] = q4_0_excess(token + block * BLOCK);
                }
            }
        }
    }
}

/* rows[i] has 16 values of row i and of row i + 4. They become four steps of all eight rows. */
INLINE void transpose(bool wide, const __m256i *rows, __m256i (*steps)[2], size_t half) {
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    __m256i columns[4] = {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, d),
                          _mm256_unpackhi_epi64(c, d)};
    UNROLL for (size_t i = 0; i < 4; i++) {
        steps[i][half] = wide ? even_bytes(columns[i]) : columns[i];
        if (wide) steps[8 + i][half] = odd_bytes(columns[i]);
    }
}

typedef struct {
    const uint8_t *data[PANEL_ROWS];
    const float *scales[PANEL_ROWS];
} panel_rows;

INLINE void unpack_block(weight_type type, const panel_rows *rows, size_t block, panel_block *into) {
    size_t offset = block * block_stride(type), at = block * MERGED_SCALES;
    for (size_t half = 0; half < 2; half++) {
        const uint8_t *const *data = rows->data + 8 * half;
        const float *const *d = rows->scales + 8 * half;
        __m256i low[4], high[4];
        UNROLL for (size_t i = 0; i < 4; i++) {
            size_t row = type == WEIGHTS_Q8ALIGN ? i / 2 * 2 : i;
            block_pair pair = load_blocks(type, data[row] + offset, data[row + 4] + offset, i % 2);
            low[i] = pair.low;
            high[i] = pair.high;
        }
        transpose(type != WEIGHTS_Q4_0, low, into->steps, half);
        transpose(type != WEIGHTS_Q4_0, high, into->steps + 4, half);
        if (type == WEIGHTS_Q8ALIGN) {
            __m256i even = load_lanes((const uint8_t *)(d[0] + at), (const uint8_t *)(d[4] + at));
            __m256i odd = load_lanes((const uint8_t *)(d[2] + at), (const uint8_t *)(d[6] + at));
            into->scales[half] = _mm256_castsi256_ps(_mm256_unpacklo_epi64(even, odd));
        } else {
            into->scales[half] = gather_scales(data, offset);
        }
    }
}

/* The next panel's bytes, fetched a few lines at a time between the multiplies of this one. */
typedef struct {
    uintptr_t data, scales;
    size_t data_lines, scale_lines; /* for each block of each tile */
} lookahead;

INLINE void multiply_tile(bool wide, size_t tokens, const uint8_t *panel, const uint8_t *tile, size_t blocks,
                                 __m256 (*totals)[2], lookahead *ahead) {
    __m256 partial[TILE_TOKENS][2];
    UNROLL for (size_t i = 0; i < 2 * tokens; i++) partial[i / 2][i % 2] = _mm256_setzero_ps();
    for (; blocks; blocks--, panel += panel_block_bytes(wide), tile += tile_block_bytes(wide)) {
        const panel_block *w = (const panel_block *)panel;
        const tile_block *a = (const tile_block *)tile;
        for (size_t line = 0; line < ahead->data_lines; line++, ahead->data += 64) prefetch(ahead->data);
        for (size_t line = 0; line < ahead->scale_lines; line++, ahead->scales += 64) prefetch(ahead->scales);

        __m256i sums[TILE_TOKENS][2];
        UNROLL for (size_t step = 0; step < steps_of(wide); step++) {
            __m256i rows[2] = {w->steps[step][0], w->steps[step][1]};
            UNROLL for (size_t i = 0; i < 2 * tokens; i++) {
                __m256i *sum = &sums[i / 2][i % 2], x = _mm256_set1_epi32(a->steps[i / 2 * steps_of(wide) + step]);
                /* Sixteen products of q4_0 sum to at most 16 * 15 * 127, which fits 16 bits. */
                __m256i product = wide ? _mm256_madd_epi16(rows[i % 2], x) : _mm256_maddubs_epi16(rows[i % 2], x);
                *sum = !step ? product : wide ? _mm256_add_epi32(*sum, product) : _mm256_add_epi16(*sum, product);
                KEEP_IN_REGISTER(*sum);
            }
        }
        UNROLL for (size_t i = 0; i < 2 * tokens; i++) {
            size_t t = i / 2, half = i % 2;
            __m256i sum = sums[t][half];
            if (!wide)
                sum = _mm256_sub_epi32(_mm256_madd_epi16(sum, _mm256_set1_epi16(1)), _mm256_set1_epi32(a->excess[t]));
            __m256 both = _mm256_mul_ps(w->scales[half], _mm256_set1_ps(a->scales[t]));
            partial[t][half] = _mm256_add_ps(partial[t][half], _mm256_mul_ps(_mm256_cvtepi32_ps(sum), both));
        }
    }
    UNROLL for (size_t i = 0; i < 2 * tokens; i++)
        totals[i / 2][i % 2] = _mm256_add_ps(totals[i / 2][i % 2], partial[i / 2][i % 2]);
}

/* Returns the staged bytes that follow these tiles. */
INLINE const uint8_t *multiply_tiles(bool wide, const batch *input, const uint8_t *tile, size_t blocks,
                                            __m256 (*totals)[2], lookahead *ahead) {
    for (size_t first = 0; first < input->count; first += TILE_TOKENS, tile += blocks * tile_block_bytes(wide)) {
        switch (input->count - first) {
        case 1: multiply_tile(wide, 1, input->staged, tile, blocks, totals + first, ahead); break;
        case 2: multiply_tile(wide, 2, input->staged, tile, blocks, totals + first, ahead); break;
        case 3: multiply_tile(wide, 3, input->staged, tile, blocks, totals + first, ahead); break;
        default: multiply_tile(wide, 4, input->staged, tile, blocks, totals + first, ahead);
        }
    }
    return tile;
}

INLINE void one_panel(weight_type type, const matrix *weights, size_t first_row, const batch *input,
                             __m256 (*totals)[2]) {
    bool wide = type != WEIGHTS_Q4_0, planes = type == WEIGHTS_Q8ALIGN;
    size_t blocks = weights->cols / BLOCK, tiles = round_up(input->count, TILE_TOKENS) / TILE_TOKENS;
    panel_rows rows;
    for (size_t i = 0; i < PANEL_ROWS; i++) {
        /* Lanes past the last row repeat it, and are not stored. */
        size_t row = smaller(first_row + i, weights->rows - 1);
        rows.data[i] = row_start(type, weights, row);
        rows.scales[i] = planes ? weights->scales + row / 2 * blocks * MERGED_SCALES : NULL;
    }
    lookahead ahead = {
        .data = (uintptr_t)rows.data[0] + PANEL_ROWS * row_bytes(type, weights->cols),
        .scales = (uintptr_t)rows.scales[0] + PANEL_ROWS * blocks * 2 * sizeof(float),
        .data_lines = round_up(PANEL_ROWS * row_bytes(type, BLOCK), 64 * tiles) / (64 * tiles),
        .scale_lines = !planes ? 0 : tiles == 1 ? 2 : 1,
    };
    const uint8_t *tile = input->staged + panel_bytes(weights->cols);
    for (size_t lane = 0; lane < smaller(SUM_LANES, blocks); lane++) {
        size_t count = 0;
        for (size_t block = lane; block < blocks; block += SUM_LANES)
            unpack_block(type, &rows, block, (panel_block *)(input->staged + count++ * panel_block_bytes(wide)));
        tile = multiply_tiles(wide, input, tile, count, totals, &ahead);
    }
}

AVX2 void avx2_multiply_panels(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    for (size_t row = 0; row < weights->rows; row += PANEL_ROWS) {
        __m256 totals[MAX_BATCH][2];
        memset(totals, 0, input->count * sizeof *totals);
        if (weights->type == WEIGHTS_Q8_0) one_panel(WEIGHTS_Q8_0, weights, row, input, totals);
        if (weights->type == WEIGHTS_Q4_0) one_panel(WEIGHTS_Q4_0, weights, row, input, totals);
        if (weights->type == WEIGHTS_Q8ALIGN) one_panel(WEIGHTS_Q8ALIGN, weights, row, input, totals);
        for (size_t token = 0; token < input->count; token++) {
            float *into = out + token * out_stride + row;
            if (weights->rows - row >= PANEL_ROWS) memcpy(into, totals[token], sizeof *totals);
            else memcpy(into, totals[token], (weights->rows - row) * sizeof(float));
        }
    }
}
#endif
