/* Threads, locks, atomics and pinning, on POSIX and on Windows. Include it before any system header. */
#ifndef ENGINE_THREADS_H
#define ENGINE_THREADS_H

#if defined(__linux__) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE
#endif

#include <stdbool.h>
#include <stdint.h>

#ifdef _WIN32
#include <windows.h>

typedef HANDLE os_thread;
typedef SRWLOCK os_lock;
typedef CONDITION_VARIABLE os_signal;
typedef volatile LONG64 os_atomic;
typedef GROUP_AFFINITY os_affinity;
#define OS_THREAD_MAIN(name, argument) static DWORD WINAPI name(void *argument)

static inline bool os_start(os_thread *thread, LPTHREAD_START_ROUTINE body, void *argument) {
    return (*thread = CreateThread(NULL, 0, body, argument, 0, NULL)) != NULL;
}
static inline void os_join(os_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}
static inline void os_lock_init(os_lock *lock) { InitializeSRWLock(lock); }
static inline void os_lock_free(os_lock *lock) { (void)lock; }
static inline void os_acquire(os_lock *lock) { AcquireSRWLockExclusive(lock); }
static inline void os_release(os_lock *lock) { ReleaseSRWLockExclusive(lock); }
static inline void os_signal_init(os_signal *signal) { InitializeConditionVariable(signal); }
static inline void os_signal_free(os_signal *signal) { (void)signal; }
static inline void os_wait(os_signal *signal, os_lock *lock) {
    SleepConditionVariableSRW(signal, lock, INFINITE, 0);
}
static inline void os_wake_all(os_signal *signal) { WakeAllConditionVariable(signal); }
static inline void os_relax(void) { YieldProcessor(); }
static inline void os_yield(void) { SwitchToThread(); }
static inline int64_t os_process(void) { return GetCurrentProcessId(); }

static inline int64_t os_microseconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (int64_t)((double)now.QuadPart * 1e6 / (double)frequency.QuadPart);
}

static inline int64_t os_load(os_atomic *cell) { return InterlockedCompareExchange64(cell, 0, 0); }
static inline void os_store(os_atomic *cell, int64_t value) { InterlockedExchange64(cell, value); }
static inline int64_t os_add(os_atomic *cell, int64_t step) {
    return InterlockedExchangeAdd64(cell, step) + step;
}
static inline bool os_swap_if(os_atomic *cell, int64_t expected, int64_t value) {
    return InterlockedCompareExchange64(cell, value, expected) == expected;
}

/* Cores are numbered through the processor groups in order. */
static inline bool os_pin(int core, os_affinity *before) {
    for (WORD group = 0; core >= 0 && group < GetActiveProcessorGroupCount(); group++) {
        int size = (int)GetActiveProcessorCount(group);
        if (core < size) {
            GROUP_AFFINITY wanted = {.Mask = (KAFFINITY)1 << core, .Group = group};
            return SetThreadGroupAffinity(GetCurrentThread(), &wanted, before) != 0;
        }
        core -= size;
    }
    return false;
}
static inline void os_unpin(const os_affinity *before) {
    SetThreadGroupAffinity(GetCurrentThread(), before, NULL);
}

#else
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t os_thread;
typedef pthread_mutex_t os_lock;
typedef pthread_cond_t os_signal;
typedef _Atomic int64_t os_atomic;
#define OS_THREAD_MAIN(name, argument) static void *name(void *argument)

static inline bool os_start(os_thread *thread, void *(*body)(void *), void *argument) {
    return pthread_create(thread, NULL, body, argument) == 0;
}
static inline void os_join(os_thread thread) { pthread_join(thread, NULL); }
static inline void os_lock_init(os_lock *lock) { pthread_mutex_init(lock, NULL); }
static inline void os_lock_free(os_lock *lock) { pthread_mutex_destroy(lock); }
static inline void os_acquire(os_lock *lock) { pthread_mutex_lock(lock); }
static inline void os_release(os_lock *lock) { pthread_mutex_unlock(lock); }
static inline void os_signal_init(os_signal *signal) { pthread_cond_init(signal, NULL); }
static inline void os_signal_free(os_signal *signal) { pthread_cond_destroy(signal); }
static inline void os_wait(os_signal *signal, os_lock *lock) { pthread_cond_wait(signal, lock); }
static inline void os_wake_all(os_signal *signal) { pthread_cond_broadcast(signal); }
static inline void os_yield(void) { sched_yield(); }
static inline int64_t os_process(void) { return getpid(); }

static inline void os_relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline int64_t os_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline int64_t os_load(os_atomic *cell) { return atomic_load(cell); }
static inline void os_store(os_atomic *cell, int64_t value) { atomic_store(cell, value); }
static inline int64_t os_add(os_atomic *cell, int64_t step) { return atomic_fetch_add(cell, step) + step; }
static inline bool os_swap_if(os_atomic *cell, int64_t expected, int64_t value) {
    return atomic_compare_exchange_strong(cell, &expected, value);
}

#ifdef __linux__
/* One cpu_set_t holds 1,024 cores, and the kernel refuses a set smaller than its own. */
typedef struct {
    cpu_set_t sets[8];
} os_affinity;

static inline bool os_pin(int core, os_affinity *before) {
    os_affinity wanted = {0};
    if (core < 0 || (size_t)core >= 8 * sizeof wanted) return false;
    CPU_SET_S((size_t)core, sizeof wanted, wanted.sets);
    return sched_getaffinity(0, sizeof *before, before->sets) == 0 &&
           sched_setaffinity(0, sizeof wanted, wanted.sets) == 0;
}
static inline void os_unpin(const os_affinity *before) { sched_setaffinity(0, sizeof *before, before->sets); }
#else
/* macOS cannot pin a thread. */
typedef int os_affinity;
static inline bool os_pin(int core, os_affinity *before) {
    (void)core;
    *before = 0;
    return false;
}
static inline void os_unpin(const os_affinity *before) { (void)before; }
#endif

#endif
#endif
