/* What the thread pool needs from the compiler, the CPU and the system. */
#ifndef FASTCONV_PLATFORM_H
#define FASTCONV_PLATFORM_H

#include <sys/mman.h>
#include <unistd.h>

#define load_acquire(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define add_release(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_RELEASE)
#define replace_if_equal(counter, old, new) __sync_bool_compare_and_swap(counter, old, new)
#if defined(__x86_64__)
#include <cpuid.h>
#define CPU_HAS(feature) __builtin_cpu_supports(feature)
/* Older compilers have no name for it. */
static inline int has_avx_vnni(void) {
    unsigned features, unused;
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
}
#define spin_once() __builtin_ia32_pause()
#else
#define CPU_HAS(feature) 0
#define has_avx_vnni() 0
#define spin_once() ((void)0)
#endif
#define CPU_HAS_AVX2 (CPU_HAS("avx2") && CPU_HAS("fma") && CPU_HAS("bmi") && CPU_HAS("bmi2"))
#define CPU_HAS_AVX512 (CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512dq") && CPU_HAS("avx512vl"))
#define CPU_HAS_AVX512_VNNI CPU_HAS("avx512vnni")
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
#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#endif
#if _OPENMP >= 201511 && (defined(__clang__) || __GNUC__ >= 9)
#define release_openmp_threads() omp_pause_resource_all(omp_pause_soft)
#else
#define release_openmp_threads() 0
#endif

#endif
