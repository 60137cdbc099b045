/* Advice to the compiler and the CPU. None of it changes a result. */
#ifndef ENGINE_HINTS_H
#define ENGINE_HINTS_H

#include <stdint.h>

#include "cpu.h"

/* An address is an integer here because it may lie past the weights, which only a prefetch can bear. */
#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define UNROLL
#define NO_UNROLL
#ifdef CPU_X86
#define prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#else
#define prefetch(address) __prefetch((const void *)(address))
#endif
#else
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define prefetch(address) __builtin_prefetch((const void *)(uintptr_t)(address))
#endif

#endif
