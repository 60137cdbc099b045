#include "cpu.h"

#ifdef CPU_X86
#include "avx2_blocks.h"
#include "encode.h"
#include "multiply_f16.h"

/* From this many tokens on, transposing the weights pays. */
#define PANEL_TOKENS 7

KERNEL void stage(weight_type type, size_t cols, const batch *input) {
    if (type == WEIGHTS_F16) return;
    if (input->count >= PANEL_TOKENS) avx2_stage_panels(type, cols, input);
    else avx2_stage_rows(cols, input);
}

KERNEL void multiply(const matrix *weights, const batch *input, float *out, size_t out_stride) {
    if (weights->type == WEIGHTS_F16) multiply_f16(weights, input, out, out_stride);
    else if (input->count >= PANEL_TOKENS) avx2_multiply_panels(weights, input, out, out_stride);
    else avx2_multiply_rows(weights, input, out, out_stride);
}

const kernel_set avx2_kernels = {"avx2", encode_token, pack_pair, swiglu, stage, multiply};
#endif
