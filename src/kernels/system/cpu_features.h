/* Which of the features that targets.py names this processor has. */
#ifndef HG_CPU_FEATURES_H
#define HG_CPU_FEATURES_H

#include <string.h>

/* 1 or 0, or -1 for a name that is not known on this architecture. */
static int hg_has_feature(const char *name) {
#if defined(HG_EMULATED)
    return 1;
#elif defined(__x86_64__)
/* The builtin takes only a literal. It also checks that the system saves the wide registers. */
#define HG_FEATURE(literal) if (!strcmp(name, literal)) return __builtin_cpu_supports(literal) != 0
    HG_FEATURE("avx2");
    HG_FEATURE("fma");
    HG_FEATURE("avx512f");
    HG_FEATURE("avx512dq");
    HG_FEATURE("avx512bw");
    HG_FEATURE("avx512vl");
#endif
    return -1;
}

#endif
