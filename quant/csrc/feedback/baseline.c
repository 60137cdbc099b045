/* The search for the target's own instruction set: SSE2 on x86-64, NEON on aarch64. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-trapping-math") /* or gcc will not vectorize the selects */
#endif
#define ROUND_GROUP round_group_baseline
#include "search.h"
