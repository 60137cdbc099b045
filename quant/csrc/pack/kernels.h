/* All the packers, compiled once for each instruction set by the file that includes this. */
#include "pack.h"
#include "simd.h"

#include "blocks.h"

#include "floats.h"
#include "decode.h"
#include "reference.h"
#include "lanes.h"
#include "fitting.h"
#include "searches.h"
#include "smallblocks.h"
#include "pairedblocks.h"
#include "grid.h"
#include "superblocks.h"
#include "matrices.h"
#include "comparing.h"

static const Codec CODECS[] = {
    [TYPE_F32] = {1, 4, encode_f32, decode_f32, NULL},
    [TYPE_F16] = {1, 2, encode_f16, decode_f16, NULL},
    [TYPE_BF16] = {1, 2, encode_bf16, decode_bf16, NULL},
    [TYPE_Q8_0] = {32, 34, encode_q8_0, decode_q8_0, put_q8_0},
    [TYPE_Q4_0] = {32, 18, encode_q4_0, decode_q4_0, put_q4_0},
    [TYPE_Q4_1] = {32, 20, encode_q4_1, decode_q4_1, put_q4_1},
    [TYPE_Q5_0] = {32, 22, encode_q5_0, decode_q5_0, put_q5_0},
    [TYPE_Q5_1] = {32, 24, encode_q5_1, decode_q5_1, put_q5_1},
    [TYPE_IQ4_NL] = {32, 18, encode_iq4_nl, decode_iq4_nl, put_iq4_nl},
    [TYPE_MXFP4] = {32, 17, encode_mxfp4, decode_mxfp4, NULL},
    [TYPE_Q2_0] = {64, 18, encode_q2_0, decode_q2_0, put_q2_0},
    [TYPE_Q2_K] = {256, 84, encode_q2_k, decode_q2_k, put_q2_k},
    [TYPE_Q3_K] = {256, 110, encode_q3_k, decode_q3_k, put_q3_k},
    [TYPE_Q4_K] = {256, 144, encode_q4_k, decode_q4_k, put_q4_k},
    [TYPE_Q5_K] = {256, 176, encode_q5_k, decode_q5_k, put_q5_k},
    [TYPE_Q6_K] = {256, 210, encode_q6_k, decode_q6_k, put_q6_k},
    [TYPE_IQ4_XS] = {256, 136, encode_iq4_xs, decode_iq4_xs, put_iq4_xs},
};

static int block_size(int type, int *weights, int *bytes) {
    if (type < 0 || type >= (int)(sizeof CODECS / sizeof *CODECS) || !CODECS[type].encode) return 0;
    *weights = CODECS[type].weights;
    *bytes = CODECS[type].bytes;
    return 1;
}

KERNEL int pack_matrix(const Matrix *from, const Blocks *to, const float *importance, int keep_grid) {
    Codec codec = CODECS[to->type];
    if (keep_grid && to->type == TYPE_Q4_0) codec.encode = encode_q4_0_keeping_grid;
    const int weighs = codec.weights > 1 && to->type != TYPE_Q8_0;
    return pack_with(&codec, *from, to, weighs ? importance : NULL);
}

KERNEL void unpack_matrix(const Blocks *from, char *to, ptrdiff_t rows, ptrdiff_t cols,
                          ptrdiff_t row_stride) {
    const Codec *codec = &CODECS[from->type];
    for (ptrdiff_t row = 0; row < rows; row++) {
        codec->decode(from->data + row * from->row_stride, cols / codec->weights, to + row * row_stride);
    }
}

KERNEL void compare_matrix(const Matrix *source, const Blocks *blocks, int shared, float *sums) {
    compare_with(&CODECS[blocks->type], *source, blocks, shared, sums);
}

KERNEL int lay_out_blocks(int type, const char *scales, const uint8_t *codes, ptrdiff_t count, uint8_t *to) {
    const Codec *codec = &CODECS[type];
    if (!codec->put) return 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        SuperScales s;
        memcpy(&s, scales + i * sizeof s, sizeof s);
        codec->put(to + i * codec->bytes, &s, codes + i * codec->weights);
    }
    return 1;
}

#define KERNELS(name) {name, block_size, pack_matrix, unpack_matrix, compare_matrix, lay_out_blocks}
