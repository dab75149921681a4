/* Which of the features that targets.py names this processor has. */
#ifndef HG_CPU_FEATURES_H
#define HG_CPU_FEATURES_H

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

/* 1 or 0, or -1 for a name that is not known on this architecture. */
static int hg_has_feature(const char *name) {
#if defined(__x86_64__)
#if defined(HG_EMULATED)
#define HG_FEATURE(literal) if (!strcmp(name, literal)) return 1
#else
/* The builtin takes only a literal. It also checks that the system saves the wide registers. */
#define HG_FEATURE(literal) if (!strcmp(name, literal)) return __builtin_cpu_supports(literal) != 0
#endif
    HG_FEATURE("avx2");
    HG_FEATURE("fma");
    HG_FEATURE("avx512f");
    HG_FEATURE("avx512dq");
    HG_FEATURE("avx512bw");
    HG_FEATURE("avx512vl");
    HG_FEATURE("avx512bf16");
    if (!strcmp(name, "amx")) { /* which older compilers' builtin does not know */
        unsigned eax, ebx, ecx, edx, wanted = 1 << 22 | 1 << 24; /* AMX-BF16 and AMX-TILE */
        return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & wanted) == wanted;
    }
#elif defined(__aarch64__)
    if (!strcmp(name, "bf16")) {
        int has = 0;
#if defined(__linux__)
        has = getauxval(AT_HWCAP2) >> 14 & 1; /* HWCAP2_BF16, which older headers lack */
#elif defined(__APPLE__)
        size_t size = sizeof has;
        if (sysctlbyname("hw.optional.arm.FEAT_BF16", &has, &size, NULL, 0)) has = 0;
#endif
        return has != 0;
    }
#endif
    return -1;
}

#endif
