// Counters in global memory, by which blocks tell each other what they have written.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal::ptx {

/// Adds 1, after every write that this thread has made or seen.
FOVEAL_DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// This thread's later reads see what was written before the counts that it finds.
FOVEAL_DEVICE int read_count(const int* counter) {
  int count = 0;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

FOVEAL_DEVICE void sleep(u32 nanoseconds) { asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds)); }

}  // namespace foveal::ptx
