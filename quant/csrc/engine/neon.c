/* For Arm CPUs without the dot-product extension. */
#include "cpu.h"

#ifdef CPU_ARM
#define SIMD_NEON
#include "simd.h"

#define TARGET
#define KERNELS_NAME neon_kernels
#define KERNELS_LABEL "neon"

/* Two products fit 16 bits, because an activation is never -128. */
INLINE int32x4_t tile_sums(const int8x16_t *tokens, const int8x16_t *rows) {
    int32x4_t sums[4];
    for (int corner = 0; corner < 4; corner++) {
        int8x8_t a[4], w[4];
        for (int run = 0; run < 4; run++) {
            a[run] = corner / 2 ? vget_high_s8(tokens[run]) : vget_low_s8(tokens[run]);
            w[run] = corner % 2 ? vget_high_s8(rows[run]) : vget_low_s8(rows[run]);
        }
        sums[corner] = vpadalq_s16(vpaddlq_s16(vmlal_s8(vmull_s8(a[0], w[0]), a[1], w[1])),
                                   vmlal_s8(vmull_s8(a[2], w[2]), a[3], w[3]));
    }
    return vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
}

#include "neon_tiles.h"
#endif
