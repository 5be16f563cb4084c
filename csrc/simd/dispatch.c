/* Run-time detection of the instruction sets that the processor supports. */
#include "simd.h"

extern const KernelTable fastml_amx, fastml_avx512_vnni, fastml_avx_vnni, fastml_avx2;
extern const KernelTable fastml_arm_dotprod, fastml_baseline;

#if defined(__x86_64__)
#include <cpuid.h>

enum {
    CPUID_EXTENDED_FEATURES = 7,                   /* The leaf that holds the bits below. */
    CPUID_AVX_VNNI = 1 << 4,                       /* In EAX of subleaf 1. */
    CPUID_AMX = (1 << 22) | (1 << 24) | (1 << 25), /* AMX-BF16, AMX-TILE and AMX-INT8, in EDX of subleaf 0. */
};

static int has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

/* Uses CPUID, because __builtin_cpu_supports in older Clang has no name for this feature. */
static int has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return has_avx2() && __get_cpuid_count(CPUID_EXTENDED_FEATURES, 1, &eax, &ebx, &ecx, &edx) &&
           (eax & CPUID_AVX_VNNI);
}

static int has_avx512_vnni(void) {
    return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

/* Also requests permission to use the tile registers, which Linux requires of each process. */
static int has_amx(void) {
    enum { REQUEST_XSTATE_PERMISSION = 0x1023, XSTATE_TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return has_avx512_vnni() && __get_cpuid_count(CPUID_EXTENDED_FEATURES, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & CPUID_AMX) == CPUID_AMX && syscall(SYS_arch_prctl, REQUEST_XSTATE_PERMISSION, XSTATE_TILE_DATA) == 0;
}
#endif

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int has_dotprod(void) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
static int has_dotprod(void) {
    return 1;
}

#elif defined(__aarch64__)
static int has_dotprod(void) {
    return 0;
}
#endif

static int has_baseline(void) {
    return 1;
}

/* Fastest first. */
static const struct {
    const KernelTable *table;
    int (*is_supported)(void);
} KERNEL_TABLES[] = {
#if defined(__x86_64__) && defined(__linux__)
    {&fastml_amx, has_amx},
#endif
#if defined(__x86_64__)
    {&fastml_avx512_vnni, has_avx512_vnni},
    {&fastml_avx_vnni, has_avx_vnni},
    {&fastml_avx2, has_avx2},
#elif defined(__aarch64__)
    {&fastml_arm_dotprod, has_dotprod},
#endif
    {&fastml_baseline, has_baseline},
};

const KernelTable *fastml_simd_table(int index) {
    for (size_t i = 0; i < sizeof KERNEL_TABLES / sizeof *KERNEL_TABLES; i++) {
        if (KERNEL_TABLES[i].is_supported() && index-- == 0)
            return KERNEL_TABLES[i].table;
    }
    return NULL;
}
