/* What the thread pool needs from the compiler, the CPU and the system. Functions that can fail return 0 if they did not. */
#ifndef FASTCONV_PLATFORM_H
#define FASTCONV_PLATFORM_H

#include <stdlib.h>

#define load_acquire(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define add_release(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_RELEASE)
#define exchange(counter, new) __atomic_exchange_n(counter, new, __ATOMIC_ACQ_REL)
#define replace_if_equal(counter, old, new) __sync_bool_compare_and_swap(counter, old, new)

/* The CPU. __builtin_cpu_supports would need a library that not every compiler links. */
#if defined(__x86_64__)
#include <cpuid.h>
enum { IN_EAX, IN_EBX, IN_ECX, IN_EDX };
static inline int cpu_reports(unsigned leaf, unsigned subleaf, int place, unsigned bits) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && (words[place] & bits) == bits;
}
static inline int system_saves(unsigned registers) {
    unsigned saved = 0;
    if (cpu_reports(1, 0, IN_ECX, bit_OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return (saved & registers) == registers;
}
#define spin_once() __builtin_ia32_pause()
#else
#define cpu_reports(...) 0
#define system_saves(registers) 0
#define spin_once() ((void)0)
#endif
#define CPU_HAS_AVX2 \
    (system_saves(0x6) && cpu_reports(1, 0, IN_ECX, bit_FMA) && cpu_reports(7, 0, IN_EBX, bit_AVX2 | bit_BMI | bit_BMI2))
#define CPU_HAS_AVX512 \
    (system_saves(0xE6) && cpu_reports(7, 0, IN_EBX, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
#define CPU_HAS_AVX512_VNNI cpu_reports(7, 0, IN_ECX, bit_AVX512VNNI)
#define has_avx_vnni() cpu_reports(7, 1, IN_EAX, 1 << 4)

/* The system. A thread that waits for a Bell sleeps until it is rung, or goes on at once if it was rung before. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

typedef DWORD ThreadKey;
#define create_key(key, destructor) ((*(key) = FlsAlloc(destructor)) == FLS_OUT_OF_INDEXES)
#define thread_value FlsGetValue
#define set_thread_value(key, value) (!FlsSetValue(key, value))

typedef HANDLE Thread;
#define default_stack_bytes() (8 << 20)
#define map_stacks(size) NULL /* only OpenMP needs them */
#define unmap_stacks(stacks, size)
static inline int start_thread(Thread *thread, void *(*body)(void *), void *value, void *stack, size_t size) {
    *thread = (HANDLE)_beginthreadex(NULL, size, (void *)body, value, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return !*thread;
}
#define join_thread(thread) (WaitForSingleObject(thread, INFINITE), CloseHandle(thread))
#define detach_thread CloseHandle
#define yield_core SwitchToThread

typedef HANDLE Bell;
#define create_bell(bell) (!(*(bell) = CreateEventW(NULL, FALSE, FALSE, NULL)))
#define ring_bell(bell) SetEvent(*(bell))
#define wait_for_bell(bell) WaitForSingleObject(*(bell), INFINITE)
#define destroy_bell(bell) CloseHandle(*(bell))

#define allocate_aligned(block, alignment, size) (!(*(block) = _aligned_malloc(size, alignment)))
#define free_aligned _aligned_free

static inline double seconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / frequency.QuadPart;
}
/* Windows counts a thread's CPU time in steps of 16 ms, which is too coarse to tell that it had no core. */
#define busy_seconds seconds
static inline int count_processors(void) {
    DWORD_PTR allowed, all;
    int is_limited = GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != all;
    return is_limited ? __builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef pthread_key_t ThreadKey;
#define create_key pthread_key_create
#define thread_value pthread_getspecific
#define set_thread_value pthread_setspecific

typedef pthread_t Thread;
static inline size_t default_stack_bytes(void) {
    pthread_attr_t attributes;
    size_t size = 0;
    pthread_attr_init(&attributes);
    pthread_attr_getstacksize(&attributes, &size);
    pthread_attr_destroy(&attributes);
    return size;
}
static inline void *map_stacks(size_t size) {
    void *stacks = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return stacks == MAP_FAILED ? NULL : stacks;
}
#define unmap_stacks munmap
static inline int start_thread(Thread *thread, void *(*body)(void *), void *value, void *stack, size_t size) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    stack ? pthread_attr_setstack(&attributes, stack, size) : pthread_attr_setstacksize(&attributes, size);
    int error = pthread_create(thread, &attributes, body, value);
    pthread_attr_destroy(&attributes);
    return error;
}
#define join_thread(thread) pthread_join(thread, NULL)
#define detach_thread pthread_detach
#define yield_core sched_yield

/* macOS has no unnamed semaphores. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int is_rung;
} Bell;
#define create_bell(bell) (*(bell) = (Bell){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}, 0)
static inline void ring_bell(Bell *bell) {
    pthread_mutex_lock(&bell->mutex);
    bell->is_rung = 1;
    pthread_cond_signal(&bell->condition);
    pthread_mutex_unlock(&bell->mutex);
}
static inline void wait_for_bell(Bell *bell) {
    pthread_mutex_lock(&bell->mutex);
    while (!bell->is_rung) pthread_cond_wait(&bell->condition, &bell->mutex);
    bell->is_rung = 0;
    pthread_mutex_unlock(&bell->mutex);
}
#define destroy_bell(bell) (pthread_cond_destroy(&(bell)->condition), pthread_mutex_destroy(&(bell)->mutex))

#define allocate_aligned posix_memalign
#define free_aligned free

static inline double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}
#define seconds() read_clock(CLOCK_MONOTONIC)
#define busy_seconds() read_clock(CLOCK_THREAD_CPUTIME_ID)
static inline int count_processors(void) {
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}
#endif

#ifdef MADV_HUGEPAGE
#define prefer_huge_pages(memory, size) madvise(memory, size, MADV_HUGEPAGE)
#else
#define prefer_huge_pages(memory, size) 0
#endif
#ifdef _SC_LEVEL2_CACHE_SIZE
#define second_level_bytes() sysconf(_SC_LEVEL2_CACHE_SIZE)
#else
#define second_level_bytes() 0
#endif

/* The compiler. */
#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs count_processors
#endif
#if _OPENMP >= 201511 && (defined(__clang__) || __GNUC__ >= 9)
#define release_openmp_threads() omp_pause_resource_all(omp_pause_soft)
#else
#define release_openmp_threads() 0
#endif

#endif
