// Resets a schedule and, for a ragged batch, lists its tiles with the costliest sequences first. One block.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/support/params.h"

namespace foveal::support {

template <class Config>
struct PlanWork {
  using Params = PlanWorkParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    if (ptx::thread_index() == 0) params.schedule.state->claimed = 0;
    if (params.schedule.list != nullptr) list_tiles(params.sequences, params.schedule);
  }

 private:
  static constexpr int kBuckets = 64;

  /// A tile's cost goes with the length that it streams. Buckets are half an octave wide, longest first.
  FOVEAL_DEVICE static int bucket(const Schedule& schedule, const rules::Sequence& sequence) {
    const int streamed = (schedule.owns_keys ? sequence.queries : sequence.keys).length;
    return kBuckets - 1 - static_cast<int>(2 * ptx::log2(static_cast<float>(streamed + 2)));
  }

  /// A counting sort. The order within a bucket varies from run to run, which changes no result.
  FOVEAL_DEVICE static void list_tiles(const rules::Sequences& sequences, const Schedule& schedule) {
    __shared__ u64 bucket_tiles[kBuckets];
    __shared__ u32 cursors[kBuckets];
    const int thread = ptx::thread_index();
    if (thread < kBuckets) bucket_tiles[thread] = 0;
    __syncthreads();

    bool overlapping = false;
    for (int batch = thread; batch < sequences.batch_size; batch += kThreads) {
      const rules::Sequence sequence = sequences[batch];
      atomicAdd(&bucket_tiles[bucket(schedule, sequence)], static_cast<u64>(schedule.tiles_of(sequence)));
      overlapping |= schedule.owned(sequences).overlaps_previous(batch);
    }
    overlapping = __syncthreads_or(static_cast<int>(overlapping)) != 0;

    u64 total = 0;
    for (int i = 0; i < kBuckets; ++i) {
      if (i == thread) cursors[i] = static_cast<u32>(total);
      total += bucket_tiles[i];
    }
    // Only overlapping sequences, which are the caller's fault, can overflow the list.
    const bool fits = total <= static_cast<u64>(schedule.tiles);
    if (thread == 0) {
      schedule.state->entries = fits ? static_cast<int>(total) : 0;
      schedule.state->overlapping = static_cast<int>(overlapping);
    }
    if (!fits) return;
    __syncthreads();

    for (int batch = thread; batch < sequences.batch_size; batch += kThreads) {
      const rules::Sequence sequence = sequences[batch];
      const int tiles = schedule.tiles_of(sequence);
      const int first = static_cast<int>(atomicAdd(&cursors[bucket(schedule, sequence)], static_cast<u32>(tiles)));
      for (int tile = 0; tile < tiles; ++tile) schedule.list[first + tile] = {batch, first};
    }
  }
};

}  // namespace foveal::support
