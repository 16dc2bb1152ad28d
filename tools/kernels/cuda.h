// As much of CUDA as the kernels use, for a C++ compiler. Its includer defines __shared__ and __syncthreads.
#include <math.h>

#include "layout.h"

#define __device__
#define __forceinline__ inline
#define KERNEL static void

struct Place { unsigned x; };
static thread_local Place blockIdx;

template <class T> static T atomicAdd(T *place, T value) { return __atomic_fetch_add(place, value, __ATOMIC_RELAXED); }

static bool exchanged(int *place, int *seen, int value) {
    return __atomic_compare_exchange_n(place, seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

static void atomicMax(int *place, int value) {
    for (int seen = __atomic_load_n(place, __ATOMIC_RELAXED); seen < value && !exchanged(place, &seen, value);) {}
}

static void atomicMin(int *place, int value) {
    for (int seen = __atomic_load_n(place, __ATOMIC_RELAXED); seen > value && !exchanged(place, &seen, value);) {}
}

static u32 __byte_perm(u32 low, u32 high, u32 order) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (u32)(((u64)high << 32 | low) >> 8 * (order >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// Follows kernels.cu, in its namespace.
#define DEFINE_RUN_BLOCK                                                                                 \
    static void run_block(int kernel, const u64 *a) {                                                    \
        static constexpr decltype(&decode) kernels[] = {decode, colour, prepare, apply, store};          \
        kernels[kernel]((u8 *)a[0], (u32 *)a[1], (Job *)a[2], a[3], (u8 *)a[4], (u8 *)a[5], a[6], a[7]); \
    }
