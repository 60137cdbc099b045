/* What a layer needs from an instruction set.

   Every kernel adds in one order, so that a token's result has the same bits on every CPU, for any thread
   count and in any batch. A dot product has SUM_LANES partial sums, each starting at zero:
     - quantized: lane b % 8 gains (float)(integer sum of block b) * (weight scale * activation scale);
     - f16: lane c % 8 gains the product at column c, which is exact in f32, so fusing changes nothing.
   The lanes are then added from the first to the last. */
#ifndef ENGINE_KERNELS_H
#define ENGINE_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "cpu.h"

#if defined(CPU_ARM) && defined(__GNUC__)
#define HAS_SMMLA_KERNELS
#endif

#define BLOCK 32
#define ROW_MULTIPLE 4
#define SUM_LANES 8
#define Q8_0_BYTES 34
#define Q4_0_BYTES 18
#define MERGED_BYTES 64
#define MERGED_SCALES 4
/* The most tokens that one call multiplies. Even, since q8align pairs them. */
#define MAX_BATCH 64

typedef enum { WEIGHTS_F16, WEIGHTS_Q8_0, WEIGHTS_Q4_0, WEIGHTS_Q8ALIGN } weight_type;
typedef enum { SOURCE_F32, SOURCE_F16, SOURCE_BF16 } source_type;

/* Consecutive rows of one expert. Only q8align has `scales`. Unless the type is f16, the columns divide
   by BLOCK and the rows by ROW_MULTIPLE. */
typedef struct {
    weight_type type;
    const uint8_t *data;
    const float *scales;
    size_t rows, cols;
} matrix;

/* Tokens that go through one expert. An encoded token is int8[cols] and then float[cols / 32] scales, or
   for f16 weights float[cols], already rounded to f16. */
typedef struct {
    const uint8_t *tokens[MAX_BATCH];
    size_t count;
    /* staged_bytes(cols) for the kernel's own arrangement of them, aligned to 64. */
    uint8_t *staged;
} batch;

typedef struct {
    const char *name;
    /* Encodes `count` values of a token for weights of this type. False if they cannot be held. */
    bool (*encode)(weight_type type, const float *values, size_t count, void *codes, float *scales);
    /* Two rows as q8align. False if a value is not finite. */
    bool (*pack_pair)(source_type type, const uint8_t *const *pair, size_t cols, bool activations,
                      int8_t *values, float *scales);
    /* gate = silu(gate) * up. Both arrays have room up to a multiple of BLOCK. */
    void (*swiglu)(float *gate, const float *up, size_t count);
    /* Runs once for a batch, before any number of multiplications by matrices of this type and width. */
    void (*stage)(weight_type type, size_t cols, const batch *input);
    /* out[token * out_stride + row] = the dot product of that row and token. */
    void (*multiply)(const matrix *weights, const batch *input, float *out, size_t out_stride);
} kernel_set;

static inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* q8align's scale plane is not counted. */
static inline size_t row_bytes(weight_type type, size_t cols) {
    return type == WEIGHTS_F16    ? 2 * cols
           : type == WEIGHTS_Q8_0 ? cols / BLOCK * Q8_0_BYTES
           : type == WEIGHTS_Q4_0 ? cols / BLOCK * Q4_0_BYTES
                                  : cols;
}

static inline size_t encoded_bytes(weight_type type, size_t cols) {
    return round_up(type == WEIGHTS_F16 ? 4 * cols : cols + cols / BLOCK * 4, 64);
}

static inline const float *token_scales(const uint8_t *token, size_t cols) {
    return (const float *)(token + cols);
}

/* Enough for 16-bit tokens, their scales and a panel of unpacked weights. */
static inline size_t staged_bytes(size_t cols) { return 3 * MAX_BATCH * round_up(cols, SUM_LANES * BLOCK); }

static inline float sum_lanes(const float *lanes) {
    float sum = lanes[0];
    for (int lane = 1; lane < SUM_LANES; lane++) sum += lanes[lane];
    return sum;
}

/* The sets that this CPU can run, fastest first. Returns how many, at most MAX_KERNEL_SETS. */
#define MAX_KERNEL_SETS 4
int usable_kernels(const kernel_set **found);

#endif
