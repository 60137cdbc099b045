/* Vectors of eight floats (vf) or eight 32-bit integers (vi), over AVX2, NEON or plain C.
 *
 * A source file defines SIMD_AVX2, SIMD_NEON or neither, then includes this and its kernels. Every function
 * that touches a vector is declared KERNEL or INLINE, which carry the instruction set, so all files compile
 * with the same flags. simd_portable.h is the definition of each operation: the other two give the same bits
 * for every input but a NaN. A mask is a vi whose lanes are 0 or -1. No pointer needs to be aligned.
 */
#ifndef GGUFSMITH_SIMD_H
#define GGUFSMITH_SIMD_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "half.h"

#define LANES 8

/* A KERNEL is compiled once. An INLINE is compiled again for each caller's constants. */
#if defined(_MSC_VER) && !defined(__clang__)
#define KERNEL static __declspec(noinline)
#define INLINE static __forceinline
#elif defined(SIMD_AVX2)
#define KERNEL static __attribute__((noinline, unused, target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline, target("avx2,fma,f16c")))
#elif defined(SIMD_NEON)
#define KERNEL static __attribute__((noinline, unused))
#define INLINE static inline __attribute__((always_inline))
#else
/* Forced inlining of loops over lanes multiplies the compile time, for a path that few machines take. */
#define KERNEL static __attribute__((noinline, unused))
#define INLINE static inline
#endif

#if defined(SIMD_AVX2)
#include "simd_avx2.h"
#elif defined(SIMD_NEON)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

#define FLOAT_SIGN INT32_MIN
#define FLOAT_MAGNITUDE INT32_MAX
#define FLOAT_EXPONENT 0x7f800000

INLINE vf vf_zero(void) { return vf_set(0.0f); }
INLINE vf vf_abs(vf a) { return vf_of_bits(vi_and(vf_bits(a), vi_set(FLOAT_MAGNITUDE))); }
INLINE vf vf_negate(vf a) { return vf_of_bits(vi_xor(vf_bits(a), vi_set(FLOAT_SIGN))); }
INLINE vf vf_scale(vf a, float factor) { return vf_mul(a, vf_set(factor)); }
INLINE vf vf_clamp(vf a, float low, float high) { return vf_min(vf_max(a, vf_set(low)), vf_set(high)); }
INLINE vi vi_clamp(vi a, int32_t low, int32_t high) { return vi_min(vi_max(a, vi_set(low)), vi_set(high)); }
/* a where the mask is set, and zero elsewhere. */
INLINE vf vf_keep(vi mask, vf a) { return vf_of_bits(vi_and(mask, vf_bits(a))); }

INLINE vf vf_with_sign_of(vf magnitude, vf sign) {
    return vf_of_bits(vi_or(vf_bits(magnitude), vi_and(vf_bits(sign), vi_set(FLOAT_SIGN))));
}

/* Magnitudes as integers: they order as the floats do, with infinity and NaN above all others. */
INLINE vi vf_magnitude_bits(vf a) { return vi_and(vf_bits(a), vi_set(FLOAT_MAGNITUDE)); }

INLINE int any_reaches(vi magnitude_bits, uint32_t limit_bits) {
    return vi_mask_bits(vi_greater(magnitude_bits, vi_set((int32_t)limit_bits - 1))) != 0;
}

INLINE vf vf_round_to_f16(vf a) {
    uint16_t halves[LANES];
    vf_store_f16(halves, a);
    return vf_load_f16(halves);
}

/* Reductions leave their result in every lane, and add in one order on all paths. */
INLINE vf vf_sum_across(vf a) {
    a = vf_add(a, vf_swap_halves(a));
    a = vf_add(a, vf_swap_pairs(a));
    return vf_add(a, vf_swap_neighbours(a));
}

INLINE vf vf_max_across(vf a) {
    a = vf_max(a, vf_swap_halves(a));
    a = vf_max(a, vf_swap_pairs(a));
    return vf_max(a, vf_swap_neighbours(a));
}

/* Lane i gets the largest lane of rows[i]. Overwrites the rows. */
INLINE vi vi_max_of_each(vi rows[LANES]) {
    vi_transpose(rows);
    const vi low = vi_max(vi_max(rows[0], rows[1]), vi_max(rows[2], rows[3]));
    return vi_max(low, vi_max(vi_max(rows[4], rows[5]), vi_max(rows[6], rows[7])));
}

#endif
