// Adds up, in order, the partial dK or dV that the parts of a split key tile have left.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"

namespace foveal::passes {

template <class Config>
concept MergePartsConfig = requires {
  typename Config::Result;  // The dtype of dK and dV.
};

template <MergePartsConfig Config>
struct MergeParts {
  using Params = MergePartsParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::release_next_kernel();
    const Schedule& schedule = params.schedule;
    if (schedule.regular.given()) {
      const Work work = schedule.regular.work<true>(ptx::block_index(), schedule.tile_rows);
      ptx::await_previous_kernel();
      merge(params, work);
    } else {
      ptx::await_previous_kernel();
      for (int item = ptx::block_index(); item < schedule.state->heavy_items; item += ptx::block_count()) {
        if (schedule.counts.heavy[item].part.count > 1)
          merge(params, schedule.heavy_work(params.sequences, item));
      }
    }
  }

 private:
  FOVEAL_DEVICE static void merge(const Params& params, const Work& work) {
    FOVEAL_NO_UNROLL
    for (int i = 0; i < 2; ++i) merge(params, work, params.partials[i], params.results[i]);
  }

  /// Each part's block takes its share of the tile's rows.
  FOVEAL_DEVICE static void merge(const Params& params, const Work& work, const Rows& partial,
                                  const Rows& result) {
    const rules::Sequence& sequence = work.sequence;
    const Part& part = work.part;
    const int rows = lesser(params.schedule.tile_rows, sequence.keys.length - work.first_row);
    const int pieces = partial.width / 4;
    for (int i = part.index * kMergingThreads + ptx::thread_index(); i < rows * pieces;
         i += part.count * kMergingThreads) {
      const int row = i / pieces;
      float sums[4] = {};
#pragma unroll 4
      for (int other = 0; other < part.count; ++other) {
        const float* values = partial.row<float>({}, part.number - part.index + other, row);
        const auto four = reinterpret_cast<const Vector<float, 4>*>(values)[i % pieces];
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += four.values[j];
      }
      Result* place = result.row<Result>(sequence, work.head, sequence.keys.start + work.first_row + row);
      reinterpret_cast<Vector<Result, 4>*>(place)[i % pieces] = {
          {ptx::narrow<Result>(sums[0]), ptx::narrow<Result>(sums[1]), ptx::narrow<Result>(sums[2]),
           ptx::narrow<Result>(sums[3])}};
    }
  }
};

}  // namespace foveal::passes
