#include "kernels.h"

#ifdef HAS_SMMLA_KERNELS
#define SIMD_NEON
#include "simd.h"

#if defined(__clang__)
#define TARGET __attribute__((target("i8mm")))
#elif !defined(__ARM_FEATURE_MATMUL_INT8)
#define TARGET __attribute__((target("arch=armv8.2-a+i8mm")))
#else
#define TARGET
#endif
#define KERNELS_NAME smmla_kernels
#define KERNELS_LABEL "smmla"

TARGET INLINE int32x4_t tile_sums(const int8x16_t *tokens, const int8x16_t *rows) {
    int32x4_t sums = vdupq_n_s32(0);
    for (int run = 0; run < 4; run++) sums = vmmlaq_s32(sums, tokens[run], rows[run]);
    return sums;
}

#include "neon_tiles.h"
#endif
