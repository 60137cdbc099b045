/* f16 weights times f16 activations, summed in f32. Include simd.h first. */
#include "hints.h"
#include "kernels.h"

#define F16_TILE_ROWS 4
#define F16_TILE_TOKENS 3
/* Rows that stay in the L2 cache while each tile of tokens passes over them. */
#define F16_BAND_ROWS 32
#define F16_PREFETCH_BYTES 512

INLINE vf add_product(vf sum, vf a, vf b) {
#if defined(SIMD_AVX2) || defined(SIMD_NEON)
    return vf_fma(a, b, sum);
#else
    return vf_add(sum, vf_mul(a, b));
#endif
}

/* The rows of a tile are `first`, `first + step` and so on. Those past the last row repeat the first. */
typedef struct {
    size_t first, step;
    /* Unless the rows are streamed, `ahead` is fetched, and advances by `pace` for every eight columns. */
    size_t pace;
    uintptr_t ahead;
} f16_rows;

INLINE void f16_tile(size_t tokens, bool streaming, const matrix *weights, f16_rows rows, const uint8_t *const *input,
                     float *out, size_t out_stride) {
    size_t cols = weights->cols, whole = cols / LANES * LANES, index[F16_TILE_ROWS];
    const uint8_t *row[F16_TILE_ROWS];
    vf sums[F16_TILE_ROWS][F16_TILE_TOKENS];
    UNROLL for (size_t r = 0; r < F16_TILE_ROWS; r++) {
        index[r] = rows.first + r * rows.step < weights->rows ? rows.first + r * rows.step : rows.first;
        row[r] = weights->data + index[r] * 2 * cols;
        UNROLL for (size_t t = 0; t < tokens; t++) sums[r][t] = vf_zero();
    }
    for (size_t col = 0; col < whole; col += LANES, rows.ahead += rows.pace) {
        vf x[F16_TILE_TOKENS];
        /* A row finishes a cache line every fourth step, so the rows take turns. */
        prefetch(streaming ? (uintptr_t)row[col / LANES % F16_TILE_ROWS] + 2 * col + F16_PREFETCH_BYTES : rows.ahead);
        UNROLL for (size_t t = 0; t < tokens; t++) x[t] = vf_load(input[t] + 4 * col);
        UNROLL for (size_t r = 0; r < F16_TILE_ROWS; r++) {
            vf w = vf_load_f16(row[r] + 2 * col);
            UNROLL for (size_t t = 0; t < tokens; t++) sums[r][t] = add_product(sums[r][t], w, x[t]);
        }
    }
    float lanes[F16_TILE_TOKENS][F16_TILE_ROWS][SUM_LANES];
    UNROLL for (size_t i = 0; i < tokens * F16_TILE_ROWS; i++)
        vf_store(lanes[i % tokens][i / tokens], sums[i / tokens][i % tokens]);
    for (size_t col = whole; col < cols; col++) {
        for (size_t i = 0; i < tokens * F16_TILE_ROWS; i++) {
            float w = float_of_half(load_u16(row[i / tokens] + 2 * col));
            lanes[i % tokens][i / tokens][col - whole] += w * ((const float *)input[i % tokens])[col];
        }
    }
    for (size_t r = 0; r < F16_TILE_ROWS; r++)
        UNROLL for (size_t t = 0; t < tokens; t++) out[t * out_stride + index[r]] = sum_lanes(lanes[t][r]);
}

INLINE void f16_tile_of(size_t tokens, bool streaming, const matrix *weights, f16_rows rows,
                        const uint8_t *const *input, float *out, size_t out_stride) {
    if (tokens == 1) f16_tile(1, streaming, weights, rows, input, out, out_stride);
    else if (tokens == 2) f16_tile(2, streaming, weights, rows, input, out, out_stride);
    else f16_tile(3, streaming, weights, rows, input, out, out_stride);
}

KERNEL void multiply_f16(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    size_t tiles = round_up(input->count, F16_TILE_TOKENS) / F16_TILE_TOKENS;
    if (tiles == 1) {
        /* Memory is the limit, and serves four long streams best. */
        f16_rows rows = {.step = round_up(weights->rows, F16_TILE_ROWS) / F16_TILE_ROWS};
        for (; rows.first < rows.step; rows.first++)
            f16_tile_of(input->count, true, weights, rows, input->tokens, out, out_stride);
        return;
    }
    for (size_t band = 0; band < weights->rows; band += F16_BAND_ROWS) {
        /* The next band is fetched evenly through the work on this one. */
        size_t end = smaller(band + F16_BAND_ROWS, weights->rows);
        f16_rows rows = {0, 1, round_up(64, tiles) / tiles, (uintptr_t)weights->data + end * 2 * weights->cols};
        for (size_t token = 0; token < input->count; token += F16_TILE_TOKENS) {
            for (rows.first = band; rows.first < end; rows.first += F16_TILE_ROWS) {
                f16_tile_of(input->count - token, false, weights, rows, input->tokens + token, out + token * out_stride,
                            out_stride);
                rows.ahead += weights->cols / LANES * rows.pace;
            }
        }
    }
}
