/* What the packers offer to the Python module and to the test driver. */
#ifndef GGUFSMITH_PACK_H
#define GGUFSMITH_PACK_H

#include <stddef.h>
#include <stdint.h>

#include "cpu.h"

/* Bits of a kernel's result. After any of them the output means nothing. */
enum { FAULT_NON_FINITE = 1, FAULT_RANGE = 2 };

/* Floats of type TYPE_F32, TYPE_F16 or TYPE_BF16. Strides are in bytes, and may be zero or negative. */
typedef struct {
    const char *data;
    int type;
    ptrdiff_t rows, cols, row_stride, col_stride;
} Matrix;

/* Rows of blocks, as many and as long as those of the Matrix that goes with them. */
typedef struct {
    uint8_t *data;
    int type;
    ptrdiff_t row_stride;
} Blocks;

static inline int sums_for(int shared) { return shared ? 5 : 4; }

typedef struct {
    const char *name;
    /* Gives the weights and bytes in a block, or returns 0 for a type that has no kernels. */
    int (*block_size)(int type, int *weights, int *bytes);
    /* `importance` is null, or has a weight for each column. */
    int (*pack)(const Matrix *from, const Blocks *to, const float *importance, int keep_grid);
    /* `to` is f32 with contiguous rows. */
    void (*unpack)(const Blocks *from, char *to, ptrdiff_t rows, ptrdiff_t cols, ptrdiff_t row_stride);
    /* `sums` is [sums_for(shared)][rows][cols / 32], as `codec.examine` describes them. */
    void (*compare)(const Matrix *source, const Blocks *blocks, int shared, float *sums);
    /* From a SuperScales for each block and a code for each weight. Returns 0 for a type that has no `put`. */
    int (*lay_out)(int type, const char *scales, const uint8_t *codes, ptrdiff_t count, uint8_t *to);
} Kernels;

extern const Kernels portable_kernels, avx2_kernels, neon_kernels;

/* The kernels that this machine can run, best first. Returns how many. */
static inline int usable_kernels(const Kernels *found[2]) {
    int count = 0;
#if defined(CPU_X86)
    if (cpu_has_avx2()) found[count++] = &avx2_kernels;
#elif defined(CPU_ARM)
    found[count++] = &neon_kernels;
#endif
    found[count++] = &portable_kernels;
    return count;
}

#endif
