// Blocks that run together and reach each other's shared memory. Needs compute capability 9.0.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal::ptx {

/// Every thread of the cluster arrives, then waits. Its earlier writes are visible after the wait.
FOVEAL_DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }

/// An arrival that publishes nothing.
FOVEAL_DEVICE void arrive_at_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

FOVEAL_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

/// The same shared variable in another block of the cluster, which must be running.
template <class T>
FOVEAL_DEVICE T* in_block(T* shared, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
  return shared;
}

}  // namespace foveal::ptx
