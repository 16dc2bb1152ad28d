// The kernels as a library for the CPU. Blocks run one after another, and each has one thread.
#include "cuda.h"

#define __shared__
#define __syncthreads()
static constexpr Place threadIdx = {0}, blockDim = {1};

#include "kernels.cu"
DEFINE_RUN_BLOCK

extern "C" void launch(int kernel, unsigned blocks, const u64 *arguments) {
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block(kernel, arguments);
}
