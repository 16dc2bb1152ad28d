// Runs the kernels on real threads, so that sanitizers see their races and stray accesses. threads.py feeds it.
//
// Two teams of threads take alternate blocks, and meet only between launches. Each has its own copy of the kernels,
// and so its own shared memory. A race between neighbouring blocks then shows, as well as one inside a block.
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "cuda.h"

enum { TEAM = 5, REGION_SHIFT = 40 };
static thread_local Place threadIdx;
static constexpr Place blockDim = {TEAM};
static thread_local std::barrier<> *team_barrier;

#define __shared__ static
#define __syncthreads() team_barrier->arrive_and_wait()

namespace even {
#include "kernels.cu"
DEFINE_RUN_BLOCK
}
namespace odd {
#include "kernels.cu"
DEFINE_RUN_BLOCK
}

static void launch(int kernel, unsigned blocks, const u64 *arguments) {
    std::barrier<> evens(TEAM), odds(TEAM);
    std::vector<std::jthread> threads;
    for (unsigned i = 0; i < 2 * TEAM; i++)
        threads.emplace_back([&, i] {
            threadIdx.x = i / 2;
            team_barrier = i % 2 ? &odds : &evens;
            for (blockIdx.x = i % 2; blockIdx.x < blocks; blockIdx.x += 2) {
                (i % 2 ? odd::run_block : even::run_block)(kernel, arguments);
                __syncthreads(); // The next block takes over the shared memory.
            }
        });
}

static u64 number() {
    u64 value;
    if (!fread(&value, sizeof value, 1, stdin)) exit(2);
    return value;
}

// Reads regions of memory and launches, and writes the regions as they end up. An address has its region's number,
// counted from 1, in its high bits.
int main() {
    std::vector<std::vector<u8>> regions(number());
    for (auto &region : regions) {
        region.resize(number());
        if (!fread(region.data(), region.size(), 1, stdin)) return 2;
    }
    for (u64 launches = number(); launches; launches--) {
        u64 kernel = number(), blocks = number(), arguments[8];
        for (u64 &argument : arguments) {
            argument = number();
            if (u64 region = argument >> REGION_SHIFT)
                argument += (u64)regions[region - 1].data() - (region << REGION_SHIFT);
        }
        launch((int)kernel, (unsigned)blocks, arguments);
    }
    for (auto &region : regions) fwrite(region.data(), region.size(), 1, stdout);
}
