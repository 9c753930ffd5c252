// Finds out whether packed sequences share rows; see is_refused.
#pragma once

#include "kernels/ptx/thread.cuh"
#include "rules/sequences.h"

namespace foveal {

/// All `threads` of the block take part.
FOVEAL_DEVICE int any_overlap(const rules::Sequences& sequences, bool keys_too, int threads) {
  bool overlapping = false;
  for (int batch = ptx::thread_index(); batch < sequences.batch_size; batch += threads) {
    overlapping |=
        sequences.queries.overlaps_previous(batch) || (keys_too && sequences.keys.overlaps_previous(batch));
  }
  return __syncthreads_or(static_cast<int>(overlapping));
}

}  // namespace foveal
