/* Products of float matrices through 16-bit integers, of which AVX2 multiplies twice as many at once. */
#ifndef GGUFSMITH_PRODUCTS_H
#define GGUFSMITH_PRODUCTS_H

#include <stddef.h>

/* `count` vectors of `length` floats. The steps are in floats, and one of the two is 1. */
typedef struct {
    const float *values;
    size_t count, length, vector_step, element_step;
} Vectors;

/* out[i][j] is the dot product of left's vector i and right's vector j. Returns 0 if memory ran out. */
int products_avx2(const Vectors *left, const Vectors *right, float *out);

#endif
