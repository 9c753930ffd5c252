// A ring of shared-memory stages that all of a block's threads both fill and use.
#pragma once

#include "kernels/ptx/async_copy.cuh"

namespace foveal {

/// load(step, stage) begins a step's copies. Whatever comes between this and `run_copy_ring` is hidden behind
/// the first of them.
template <int kStages, class Load>
FOVEAL_DEVICE void start_copy_ring(int steps, Load load) {
  FOVEAL_NO_UNROLL
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) load(step, step);
    ptx::commit_copies();
  }
}

/// Whether a free stage is refilled before the wait for the next step's copies, or after it. Before costs a
/// second barrier, and has one more stage in flight during the wait.
enum class Refill : unsigned char { before_wait, after_wait };

/// Keeps the copies kStages - 1 steps ahead of use(step, stage). On return the stages are free for other
/// uses.
template <int kStages, Refill kRefill = Refill::after_wait, class Load, class Use>
FOVEAL_DEVICE void run_copy_ring(int steps, Load load, Use use) {
  int stage = kStages - 1;
  FOVEAL_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    if constexpr (kRefill == Refill::after_wait) ptx::wait_copies<kStages - 2>();
    // After this barrier, nobody reads the step before.
    __syncthreads();
    if (step + kStages - 1 < steps) load(step + kStages - 1, stage);
    ptx::commit_copies();
    if constexpr (kRefill == Refill::before_wait) ptx::wait_copies<kStages - 1>(), __syncthreads();
    stage = stage + 1 == kStages ? 0 : stage + 1;
    use(step, stage);
  }
  __syncthreads();
}

}  // namespace foveal
