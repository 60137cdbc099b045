#include "codebooks.h"

#ifdef CPU_ARM
#define SIMD_NEON
#include "kernels.h"

const Kernels neon_codebooks = KERNELS("neon");
#endif
