// A ring of shared-memory stages that all of a block's threads both fill and use.
#pragma once

#include "kernels/ptx/async_copy.cuh"

namespace foveal {

/// load(step, stage) begins a step's copies, kStages - 1 steps before use(step, stage) needs them. On return
/// the stages are free for other uses.
template <int kStages, class Load, class Use>
FOVEAL_DEVICE void run_copy_ring(int steps, Load load, Use use) {
  int free_stage = 0;
  FOVEAL_NO_UNROLL
  for (int step = 1 - kStages; step < steps; ++step) {
    // After this barrier the step's copies have landed, and nobody reads those of the step before.
    ptx::wait_copies<kStages - 2>();
    __syncthreads();
    if (step + kStages - 1 < steps) load(step + kStages - 1, free_stage);
    ptx::commit_copies();
    free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
    if (step >= 0) use(step, free_stage);
  }
  __syncthreads();
}

}  // namespace foveal
