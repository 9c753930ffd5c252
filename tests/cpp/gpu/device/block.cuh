// What the test kernels share: their shared memory, and plain copies in and out of it.
#pragma once

#include "kernels/ptx/barrier.cuh"
#include "params.h"

namespace foveal::test {

template <class T>
FOVEAL_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return *reinterpret_cast<T*>(memory);
}

/// All threads of the block take part, here and in `poison`.
FOVEAL_DEVICE void copy_bytes(void* destination, const void* source, u32 bytes) {
  for (u32 word = threadIdx.x; word < bytes / 4; word += blockDim.x) {
    static_cast<u32*>(destination)[word] = static_cast<const u32*>(source)[word];
  }
}

template <class T>
FOVEAL_DEVICE void poison(T& object) {
  for (u32 word = threadIdx.x; word < sizeof(T) / 4; word += blockDim.x) {
    reinterpret_cast<u32*>(&object)[word] = ~0U;
  }
}

/// Shows the block's writes to shared memory to all its threads, TMA and the tensor cores.
FOVEAL_DEVICE void publish() {
  ptx::fence_barrier_init();
  ptx::fence_async_proxy();
  __syncthreads();
}

/// Reads this thread's registers from an array of fragments.
template <class Fragment>
FOVEAL_DEVICE Fragment read_fragment(const void* fragments) {
  return static_cast<const Fragment*>(fragments)[threadIdx.x];
}

}  // namespace foveal::test
