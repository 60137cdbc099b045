#include "cpu.h"

#ifdef CPU_ARM
#define SIMD_NEON
#include "simd.h"

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#elif defined(__GNUC__) && !defined(__ARM_FEATURE_DOTPROD)
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#else
#define TARGET
#endif
#define KERNELS_NAME sdot_kernels
#define KERNELS_LABEL "sdot"

TARGET INLINE int32x4_t tile_sums(const int8x16_t *tokens, const int8x16_t *rows) {
    int32x4_t first = vdupq_n_s32(0), second = first;
    for (int run = 0; run < 4; run++) {
        int8x8_t low = vget_low_s8(tokens[run]), high = vget_high_s8(tokens[run]);
        first = vdotq_s32(first, rows[run], vcombine_s8(low, low));
        second = vdotq_s32(second, rows[run], vcombine_s8(high, high));
    }
    return vpaddq_s32(first, second);
}

#include "neon_tiles.h"
#endif
