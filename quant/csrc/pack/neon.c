#include "pack.h"

#ifdef CPU_ARM
#define SIMD_NEON
#include "kernels.h"

const Kernels neon_kernels = KERNELS("neon");
#endif
