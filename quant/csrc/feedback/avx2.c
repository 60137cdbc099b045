/* The same search, compiled for AVX2. */
#include <math.h>
#include <string.h>

#include "group.h"

#ifdef FEEDBACK_AVX2
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC optimize("no-trapping-math") /* or gcc will not vectorize the selects */
#pragma GCC target("avx2")
#endif

#define ROUND_GROUP round_group_avx2
#include "search.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
