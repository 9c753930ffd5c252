// Adds up, in a fixed order, the sums of rows that the parts of a dQ kernel's split tile have left; see
// backward/row_sums.cuh. Each part has a block, but only the first of a tile works. A thread takes one row.
#pragma once

#include "kernels/backward/row_sums.cuh"
#include "kernels/passes/params.h"

namespace foveal::passes {

template <class Config>
concept MergeRowSumsConfig = requires {
  int{Config::kTermsQueries};    // The queries in a record of the backward workspace.
  bool{Config::kSumsRows};       // As the dQ kernel's.
  bool{Config::kCorrectsDelta};  // Likewise.
};

template <MergeRowSumsConfig Config>
struct MergeRowSums {
  using Params = MergeRowSumsParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    if (params.state != nullptr && ptx::block_index() >= params.state->parts) return;
    const Work work = params.works[ptx::block_index()];
    const RowPlace place{work.first_row + ptx::thread_index(), work.head};
    if (work.part.index > 0 || place.query >= work.sequence.queries.length) return;
    OneRowSums sums;
    for (int part = work.part.number; part < work.part.number + work.part.count; ++part) {
      const OneRowSums& more =
          params.workspace.partial_row_sums[part * ptx::thread_count() + ptx::thread_index()];
      sums = {sums.p + more.p, sums.grad_s + more.grad_s, sums.sloped_p + more.sloped_p,
              sums.sloped_grad_s + more.sloped_grad_s};
    }
    finish_row_sums<Config>(sums, params.attention, params.workspace, params.grad_lse, work.sequence, place);
  }
};

}  // namespace foveal::passes
