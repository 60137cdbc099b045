/* The Arm kernels, all on q8align's 2x2 tiles: two tokens times two rows, with one lane-wise product for the
   four scales. q8align weights are loaded as they are, and the other types' rows are interleaved in registers.

   The including file defines TARGET, the attribute of its instruction set, KERNELS_NAME, KERNELS_LABEL and
       int32x4_t tile_sums(const int8x16_t *tokens, const int8x16_t *rows)
   which turns two merged blocks into {t0.r0, t0.r1, t1.r0, t1.r1}. */
#include "encode.h"
#include "multiply_f16.h"

#define PREFETCH_BYTES 1024

typedef struct {
    int8x16_t values[4];
    float32x4_t scales;
} merged_block;

/* The staged tokens are a q8align matrix of activations: its value plane, then its scale plane. */
static float *staged_scales(const batch *input, size_t cols) {
    return (float *)(input->staged + round_up(input->count, 2) * cols);
}

INLINE void interleave(int8x16_t first, int8x16_t second, int8x16_t *into) {
    into[0] = vcombine_s8(vget_low_s8(first), vget_low_s8(second));
    into[1] = vcombine_s8(vget_high_s8(first), vget_high_s8(second));
}

/* An odd last token is paired with itself. */
static void stage(weight_type type, size_t cols, const batch *input) {
    if (type == WEIGHTS_F16) return;
    int8_t *values = (int8_t *)input->staged;
    float *scales = staged_scales(input, cols);
    for (size_t token = 0; token < input->count; token += 2) {
        const uint8_t *first = input->tokens[token], *second = input->tokens[smaller(token + 1, input->count - 1)];
        for (size_t run = 0; run < cols; run += 8, values += 16) {
            memcpy(values, first + run, 8);
            memcpy(values + 8, second + run, 8);
        }
        for (size_t block = 0; block < cols / BLOCK; block++, scales += MERGED_SCALES) {
            scales[0] = scales[1] = token_scales(first, cols)[block];
            scales[2] = scales[3] = token_scales(second, cols)[block];
        }
    }
}

INLINE merged_block load_merged(const uint8_t *values, const float *scales) {
    const int8_t *bytes = (const int8_t *)values;
    return (merged_block){{vld1q_s8(bytes), vld1q_s8(bytes + 16), vld1q_s8(bytes + 32), vld1q_s8(bytes + 48)},
                          vld1q_f32(scales)};
}

INLINE int8x16_t half_block(weight_type type, const uint8_t *block, bool upper) {
    if (type == WEIGHTS_Q8_0) return vreinterpretq_s8_u8(vld1q_u8(block + 2 + 16 * upper));
    uint8x16_t both = vld1q_u8(block + 2), nibbles = upper ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15));
    return vsubq_s8(vreinterpretq_s8_u8(nibbles), vdupq_n_s8(8));
}

/* A block of rows `row` and `row + 1`. */
INLINE merged_block load_rows(weight_type type, const matrix *weights, size_t row, size_t block) {
    size_t blocks = weights->cols / BLOCK, bytes = row_bytes(type, BLOCK), merged = row / 2 * blocks + block;
    if (type == WEIGHTS_Q8ALIGN)
        return load_merged(weights->data + merged * MERGED_BYTES, weights->scales + merged * MERGED_SCALES);
    const uint8_t *first = weights->data + (row * blocks + block) * bytes, *second = first + blocks * bytes;
    merged_block rows;
    interleave(half_block(type, first, false), half_block(type, second, false), rows.values);
    interleave(half_block(type, first, true), half_block(type, second, true), rows.values + 2);
    uint32_t halves = load_u16(first) | (uint32_t)load_u16(second) << 16;
    rows.scales = vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(halves)));
    return rows;
}

/* Two pairs of rows share each load of a pair of tokens. */
TARGET INLINE void four_rows(weight_type type, const matrix *weights, size_t row, const batch *input, float *out,
                             size_t out_stride) {
    size_t blocks = weights->cols / BLOCK, pairs = round_up(input->count, 2) / 2, step = 4 * row_bytes(type, BLOCK);
    const float *scales = staged_scales(input, weights->cols);
    uintptr_t ahead = (uintptr_t)weights->data + (row + 4) * row_bytes(type, weights->cols) + PREFETCH_BYTES;
    float32x4_t lanes[MAX_BATCH / 2][SUM_LANES][2];
    memset(lanes, 0, pairs * sizeof *lanes);
    for (size_t block = 0; block < blocks; block++, ahead += step) {
        merged_block rows[2] = {load_rows(type, weights, row, block), load_rows(type, weights, row + 2, block)};
        UNROLL for (size_t at = 0; at < step; at += 64) prefetch(ahead + at);
        for (size_t pair = 0, merged = block; pair < pairs; pair++, merged += blocks) {
            merged_block tokens = load_merged(input->staged + merged * MERGED_BYTES, scales + merged * MERGED_SCALES);
            UNROLL for (size_t i = 0; i < 2; i++) {
                float32x4_t sums = vcvtq_f32_s32(tile_sums(tokens.values, rows[i].values));
                float32x4_t *lane = &lanes[pair][block % SUM_LANES][i];
                *lane = vaddq_f32(*lane, vmulq_f32(sums, vmulq_f32(rows[i].scales, tokens.scales)));
            }
        }
    }
    for (size_t pair = 0; pair < pairs; pair++) {
        float32x4_t front = lanes[pair][0][0], back = lanes[pair][0][1];
        for (size_t lane = 1; lane < SUM_LANES; lane++) {
            front = vaddq_f32(front, lanes[pair][lane][0]);
            back = vaddq_f32(back, lanes[pair][lane][1]);
        }
        float *into = out + 2 * pair * out_stride + row;
        vst1q_f32(into, vcombine_f32(vget_low_f32(front), vget_low_f32(back)));
        if (2 * pair + 1 < input->count)
            vst1q_f32(into + out_stride, vcombine_f32(vget_high_f32(front), vget_high_f32(back)));
    }
}

TARGET static void multiply(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    if (weights->type == WEIGHTS_F16) {
        multiply_f16(weights, input, out, out_stride);
        return;
    }
    for (size_t row = 0; row < weights->rows; row += 4) {
        if (weights->type == WEIGHTS_Q8_0) four_rows(WEIGHTS_Q8_0, weights, row, input, out, out_stride);
        if (weights->type == WEIGHTS_Q4_0) four_rows(WEIGHTS_Q4_0, weights, row, input, out, out_stride);
        if (weights->type == WEIGHTS_Q8ALIGN) four_rows(WEIGHTS_Q8ALIGN, weights, row, input, out, out_stride);
    }
}

const kernel_set KERNELS_NAME = {KERNELS_LABEL, encode_token, pack_pair, swiglu, stage, multiply};
