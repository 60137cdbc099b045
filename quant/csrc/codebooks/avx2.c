#include "codebooks.h"

#ifdef CPU_X86
#define SIMD_AVX2
#include "kernels.h"

const Kernels avx2_codebooks = KERNELS("avx2");
#endif
