/* Which kernels this machine can run. */
#include "kernels.h"

#ifdef CPU_ARM
#if defined(__linux__)
#include <sys/auxv.h>
/* The bits are spelled out because older headers lack their names. */
static inline bool has_sdot(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static inline bool has_smmla(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#elif defined(__APPLE__)
#include <sys/sysctl.h>
static bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
static inline bool has_sdot(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static inline bool has_smmla(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(_WIN32)
#include <windows.h>
static inline bool has_sdot(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
static inline bool has_smmla(void) { return false; }
#else
static inline bool has_sdot(void) { return false; }
static inline bool has_smmla(void) { return false; }
#endif
#endif

extern const kernel_set portable_kernels, avx2_kernels, neon_kernels, sdot_kernels, smmla_kernels;

int usable_kernels(const kernel_set **found) {
    int count = 0;
#ifdef CPU_X86
    if (cpu_has_avx2()) found[count++] = &avx2_kernels;
#endif
#ifdef HAS_SMMLA_KERNELS
    if (has_smmla()) found[count++] = &smmla_kernels;
#endif
#ifdef CPU_ARM
    if (has_sdot()) found[count++] = &sdot_kernels;
    found[count++] = &neon_kernels;
#endif
    found[count++] = &portable_kernels;
    return count;
}
