// Comes first in each pass under key_indices. It clears the flags of faults and the sums of dK and dV, and
// its first block checks where the sequences lie.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/index_faults.cuh"

namespace foveal::passes {

template <class /*EmptyConfig*/>
struct PrepareIndices {
  using Params = PrepareIndicesParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const i64 first = i64{ptx::block_index()} * kThreads + ptx::thread_index();
    FOVEAL_UNROLL
    for (const Pieces& pieces : params.cleared) {
      for (i64 at = first; at < pieces.count; at += i64{ptx::block_count()} * kThreads)
        static_cast<Vector<u32, 4>*>(pieces.data)[at] = {};
    }
    if (ptx::block_index() != 0) return;
    const int overlapping = any_overlap(params.sequences, params.backward, kThreads);
    const int out_of_range = any_out_of_range(params.sequences, kThreads);
    if (ptx::thread_index() == 0) *params.state = {.overlapping = overlapping, .out_of_range = out_of_range};
  }
};

}  // namespace foveal::passes
