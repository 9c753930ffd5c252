// Each block scales one GradQSums and stores it as rows of the result.
#pragma once

#include "kernels/global_sums.cuh"
#include "kernels/support/params.h"
#include "kernels/support/search.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::support {

template <class Config>
struct FinishGradQ {
  using Params = FinishGradQParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(kThreads == GradQSums::kWarps * ptx::kWarpSize);
    constexpr int kQueries = Config::kTileQueries;
    ptx::follow_previous_kernel();
    // Last first: the sums written last are still in L2.
    const int index = ptx::block_count() - 1 - ptx::block_index();
    const NumberedTile place(params.attention, kQueries, index / Config::kGradQSums);
    if (!place.exists()) return;

    const int warp = ptx::warp_index();
    const GradQSums::WarpRows& sums = params.workspace.grad_q_sums[index].warps[warp];
    Accumulator<GradQSums::kColumns> grad_q;
    FOVEAL_UNROLL
    for (int i = 0; i < GradQSums::kColumns / 8; ++i) {
      const auto four = read_sums(sums.values[i]);
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) grad_q.values[4 * i + j] = four.values[j] * params.attention.score.scale;
    }
    const int block = warp / 4;
    const int row =
        place.first_row + GradQSums::first_row(kQueries, block) + warp % 4 * kWarpRows + row_in_warp();
    const int column =
        index % Config::kGradQSums * GradQSums::kChannels + GradQSums::first_column(kQueries, block);
    store_rows<typename Config::Result>(params.grad_q, place.sequence, place.sequence.queries, place.head,
                                        row, grad_q, column);
  }
};

}  // namespace foveal::support
