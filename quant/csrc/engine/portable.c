/* The kernels in plain C: the fallback, and the definition of what the others compute. */
#include "simd.h"

#include "encode.h"
#include "multiply_f16.h"

/* Returns the block's scale. */
static float read_block(const matrix *weights, size_t row, size_t block, int8_t *values) {
    size_t blocks = weights->cols / BLOCK;
    if (weights->type == WEIGHTS_Q8ALIGN) {
        size_t merged = row / 2 * blocks + block;
        for (size_t run = 0; run < 4; run++)
            memcpy(values + 8 * run, weights->data + merged * MERGED_BYTES + 16 * run + 8 * (row % 2), 8);
        return weights->scales[merged * MERGED_SCALES + row % 2];
    }
    const uint8_t *bytes = weights->data + (row * blocks + block) * row_bytes(weights->type, BLOCK);
    if (weights->type == WEIGHTS_Q8_0) {
        memcpy(values, bytes + 2, BLOCK);
    } else {
        for (size_t i = 0; i < BLOCK / 2; i++) {
            values[i] = (int8_t)((bytes[2 + i] & 15) - 8);
            values[i + BLOCK / 2] = (int8_t)((bytes[2 + i] >> 4) - 8);
        }
    }
    return float_of_half(load_u16(bytes));
}

static void stage(weight_type type, size_t cols, const batch *input) {
    (void)type, (void)cols, (void)input; /* tokens are read where they lie */
}

static void multiply(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    if (weights->type == WEIGHTS_F16) {
        multiply_f16(weights, input, out, out_stride);
        return;
    }
    for (size_t row = 0; row < weights->rows; row++) {
        float lanes[MAX_BATCH][SUM_LANES];
        memset(lanes, 0, input->count * sizeof *lanes);
        for (size_t block = 0; block < weights->cols / BLOCK; block++) {
            int8_t values[BLOCK];
            float scale = read_block(weights, row, block, values);
            for (size_t t = 0; t < input->count; t++) {
                const int8_t *codes = (const int8_t *)input->tokens[t] + block * BLOCK;
                int32_t sum = 0;
                for (size_t i = 0; i < BLOCK; i++) sum += values[i] * codes[i];
                float both = scale * token_scales(input->tokens[t], weights->cols)[block];
                lanes[t][block % SUM_LANES] += (float)sum * both;
            }
        }
        for (size_t t = 0; t < input->count; t++) out[t * out_stride + row] = sum_lanes(lanes[t]);
    }
}

const kernel_set portable_kernels = {"portable", encode_token, pack_pair, swiglu, stage, multiply};
