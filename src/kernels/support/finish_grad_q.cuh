// Each block scales one GradQSums and stores it as rows of the result, unless that was done as a chore.
#pragma once

#include "kernels/grad_q_tile.cuh"
#include "kernels/support/params.h"
#include "kernels/support/search.cuh"

namespace foveal::support {

template <class Config>
struct FinishGradQ {
  using Params = FinishGradQParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(kThreads == GradQSums::kWarps * ptx::kWarpSize);
    constexpr int kQueries = Config::kTileQueries;
    ptx::release_next_kernel();
    // Last first: the sums written last are still in L2.
    const int index = ptx::block_count() - 1 - ptx::block_index();
    const int* delivered = params.workspace.chores.delivered;
    if (delivered != nullptr) {
      ptx::await_previous_kernel();
      if (delivered[index] != 0) return;
    }
    // Where it can, this runs under the previous kernel.
    const NumberedTile place(params.attention, kQueries, index / Config::kGradQSums);
    const GradQTile<Config> tile(params.grad_q, place.sequence, place.head, place.first_row,
                                 index % Config::kGradQSums * GradQSums::kChannels);
    ptx::await_previous_kernel();
    if (!place.exists()) return;
    tile.template deliver<GradQSums::kColumns>(params.workspace.grad_q_sums[index], ptx::warp_index(),
                                               params.attention.score.scale);
  }
};

}  // namespace foveal::support
