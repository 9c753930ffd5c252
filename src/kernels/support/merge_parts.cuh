// Adds up, in order, the partial dK or dV that the parts of a split key tile have left.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/support/params.h"

namespace foveal::support {

template <class Config>
struct MergeParts {
  using Params = MergePartsParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Schedule& schedule = params.schedule;
    for (int item = ptx::block_index(); item < schedule.state->heavy_items; item += ptx::block_count()) {
      const HeavyItem heavy = schedule.survey.heavy[item];
      if (heavy.part.count == 1) continue;
      FOVEAL_UNROLL
      for (int i = 0; i < 2; ++i) merge(params, heavy, params.partials[i], params.results[i]);
    }
  }

 private:
  /// Each part's block takes its share of the tile's rows.
  FOVEAL_DEVICE static void merge(const Params& params, const HeavyItem& heavy, const Rows& partial,
                                  const Rows& result) {
    const rules::Sequence sequence = params.sequences[heavy.tile.batch];
    const Part& part = heavy.part;
    const int rows = lesser(params.schedule.tile_rows, sequence.keys.length - heavy.tile.first_row);
    const int pieces = partial.width / 4;
    for (int i = part.index * kThreads + ptx::thread_index(); i < rows * pieces; i += part.count * kThreads) {
      const int row = i / pieces;
      float sums[4] = {};
      for (int other = 0; other < part.count; ++other) {
        const float* values = partial.row<float>({}, part.number - part.index + other, row);
        const auto four = reinterpret_cast<const Vector<float, 4>*>(values)[i % pieces];
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += four.values[j];
      }
      Result* place =
          result.row<Result>(sequence, heavy.head, sequence.keys.start + heavy.tile.first_row + row);
      reinterpret_cast<Vector<Result, 4>*>(place)[i % pieces] = {
          {ptx::narrow<Result>(sums[0]), ptx::narrow<Result>(sums[1]), ptx::narrow<Result>(sums[2]),
           ptx::narrow<Result>(sums[3])}};
    }
  }
};

}  // namespace foveal::support
