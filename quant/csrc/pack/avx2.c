#include "pack.h"

#ifdef CPU_X86
#define SIMD_AVX2
#include "kernels.h"

const Kernels avx2_kernels = KERNELS("avx2");
#endif
