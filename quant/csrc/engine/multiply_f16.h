/* f16 weights times f16 activations, summed in f32. Include simd.h first. */
#include "hints.h"
#include "kernels.h"

#define F16_TILE_ROWS 4
#define F16_TILE_TOKENS 3
/* Rows that stay in the L2 cache while each tile of tokens passes over them. */
#define F16_BAND_ROWS 32

INLINE vf add_product(vf sum, vf a, vf b) {
#if defined(SIMD_AVX2) || defined(SIMD_NEON)
    return vf_fma(a, b, sum);
#else
    return vf_add(sum, vf_mul(a, b));
#endif
}

/* `ahead` advances by `pace` bytes for every eight columns. */
INLINE void f16_tile(size_t tokens, const matrix *weights, size_t first_row, const uint8_t *const *input, float *out,
                     size_t out_stride, uintptr_t ahead, size_t pace) {
    size_t cols = weights->cols, whole = cols / LANES * LANES, rows = smaller(F16_TILE_ROWS, weights->rows - first_row);
    const uint8_t *row[F16_TILE_ROWS];
    vf sums[F16_TILE_ROWS][F16_TILE_TOKENS];
    UNROLL for (size_t r = 0; r < F16_TILE_ROWS; r++) {
        row[r] = weights->data + (first_row + smaller(r, rows - 1)) * 2 * cols;
        UNROLL for (size_t t = 0; t < tokens; t++) sums[r][t] = vf_zero();
    }
    for (size_t col = 0; col < whole; col += LANES, ahead += pace) {
        vf x[F16_TILE_TOKENS];
        prefetch(ahead);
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
    for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t t = 0; t < tokens; t++) out[t * out_stride + first_row + r] = sum_lanes(lanes[t][r]);
}

KERNEL void multiply_f16(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    size_t tiles = round_up(input->count, F16_TILE_TOKENS) / F16_TILE_TOKENS, bytes = 2 * weights->cols;
    size_t band = tiles == 1 ? F16_TILE_ROWS : F16_BAND_ROWS, pace = round_up(64, tiles) / tiles;
    for (size_t first = 0; first < weights->rows; first += band) {
        /* The next band is fetched evenly through the work on this one. */
        uintptr_t ahead = (uintptr_t)weights->data + (first + band) * bytes;
        for (size_t token = 0; token < input->count; token += F16_TILE_TOKENS) {
            const uint8_t *const *tile = input->tokens + token;
            float *into = out + token * out_stride;
            for (size_t row = first; row < smaller(first + band, weights->rows); row += F16_TILE_ROWS) {
                switch (input->count - token) {
                case 1: f16_tile(1, weights, row, tile, into, out_stride, ahead, pace); break;
                case 2: f16_tile(2, weights, row, tile, into, out_stride, ahead, pace); break;
                default: f16_tile(3, weights, row, tile, into, out_stride, ahead, pace);
                }
                ahead += weights->cols / LANES * pace;
            }
        }
    }
}
