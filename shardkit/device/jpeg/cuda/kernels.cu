/* The GPU back end of the image program: from indexed JPEGs to finished batches, with the CPU path's bytes.
 *
 * NVRTC compiles this for a GPU, and tools/kernels for the CPU. Both must leave multiply-adds unfused. The kernels
 * trust every field of layout.h, since native/pack has checked them, but not the bytes of a JPEG's scan. */
#include "layout.h"

#define DEVICE static __device__ __forceinline__
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* The threads of a block share these loops, so a block of any size up to THREADS gives the same result. */
#define BETWEEN(i, first, stop) for (int i = (first) + (int)threadIdx.x; i < (stop); i += (int)blockDim.x)
#define EACH(i, count) BETWEEN(i, 0, count)

/* What one block has to do. */
struct Task {
    const u8 *photo;
    u32 *scratch;
    int item, part, row;

    template <class T> __device__ const T *at(int offset) const { return (const T *)(photo + offset); }
    __device__ int first_pixel() const { return part * PIXELS_A_BLOCK; }
    __device__ int stop_pixel(int pixels) const { return MIN(first_pixel() + PIXELS_A_BLOCK, pixels); }
};

/* Jobs differ in size, so each has as many blocks as it needs, and a block looks for its own. */
DEVICE Task find_task(const u8 *data, u32 *scratch, const Job *jobs, u64 count) {
    int low = 0, high = (int)count;
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        if (jobs[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    Job job = jobs[low];
    return {data + job.photo, scratch + job.scratch, (int)job.item, (int)(blockIdx.x - job.first_block), (int)job.row};
}

#include "pixels.cuh"

#include "apply.cuh"
#include "colour.cuh"
#include "decode.cuh"
#include "store.cuh"

/* Every kernel takes the same eight arguments of 64 bits, of which only `store` uses the last four. */
#ifndef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#endif
#define ARGUMENTS \
    const u8 *data, u32 *scratch, const Job *jobs, u64 count, u8 *out, const u8 *levels, u64 item, u64 planar
#define TASK find_task(data, scratch, jobs, count)

KERNEL decode(ARGUMENTS) { decode_segments(TASK); }
KERNEL colour(ARGUMENTS) { make_pixels(TASK); }
KERNEL prepare(ARGUMENTS) { prepare_pass(TASK); }
KERNEL apply(ARGUMENTS) { apply_pass(TASK); }

KERNEL store(ARGUMENTS) {
    if (item == 1) store_result(TASK, out, levels, planar);
    else if (item == 2) store_result(TASK, (u16 *)out, (const u16 *)levels, planar);
    else if (item == 4) store_result(TASK, (u32 *)out, (const u32 *)levels, planar);
    else store_result(TASK, (u64 *)out, (const u64 *)levels, planar);
}
