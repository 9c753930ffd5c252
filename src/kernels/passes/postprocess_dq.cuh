// The dQ postprocess. Each block scales one GradQSums and stores it as rows of dQ, unless the dK/dV kernel
// has already done so.
#pragma once

#include "kernels/backward/grad_q_tile.cuh"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class Config>
concept PostprocessDqConfig = requires {
  typename Config::Result;    // dQ's dtype.
  int{Config::kTileQueries};  // The queries in a record of the backward workspace.
  int{Config::kGradQSums};    // The GradQSums in a record.
};

template <PostprocessDqConfig Config>
struct PostprocessDq {
  using Params = PostprocessDqParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(kThreads == GradQSums::kWarps * ptx::kWarpSize);
    constexpr int kQueries = Config::kTileQueries;
    ptx::release_next_kernel();
    // Last first: the sums written last are still in L2.
    const int index = ptx::block_count() - 1 - ptx::block_index();
    const int* postprocessed = params.workspace.fused_passes.postprocessed;
    if (postprocessed != nullptr) {
      ptx::await_previous_kernel();
      if (postprocessed[index] != 0) return;
    }
    // Where it can, this runs under the previous kernel.
    const NumberedTile place(params.attention, kQueries, index / Config::kGradQSums);
    const GradQTile<Config> tile(params.grad_q, place.sequence, place.head, place.first_row,
                                 index % Config::kGradQSums * GradQSums::kChannels);
    ptx::await_previous_kernel();
    if (!place.exists()) return;
    tile.template store<GradQSums::kColumns>(params.workspace.grad_q_sums[index], ptx::warp_index(),
                                             params.attention.score.scale);
  }
};

}  // namespace foveal::passes
