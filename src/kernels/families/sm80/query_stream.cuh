// How a dK/dV kernel brings in the queries that see its keys. Its Memory has the members `q`, `grad_out`,
// `terms` and `control`. In a common base class, NVRTC would no longer see that they are in shared memory.
#pragma once

#include "kernels/families/sm80/rows.cuh"

namespace foveal::sm80 {

template <class Config, class Memory>
FOVEAL_DEVICE int record_of(const Memory& memory, const BackwardParams& params, Step step) {
  return BackwardWorkspace::record<Config::kTileQueries>(params.attention, memory.control.work.sequence,
                                                         step.head, step.first_row);
}

/// Begins a step's copies.
template <class Config, class Memory>
FOVEAL_DEVICE void load_queries(Memory& memory, const BackwardParams& params, Step step, int stage) {
  using Terms = QueryTerms<Config::kTileQueries>;
  constexpr int kThreads = Skeleton<Config>::kThreads;
  const auto load = [&](const Rows& tensor, auto& tile) {
    HeadRows::of_queries(tensor, memory.control.work, step.head)
        .template load<kThreads>(tile, step.first_row);
  };
  load(params.q, memory.q[stage]);
  load(params.grad_out, memory.grad_out[stage]);
  static_assert(sizeof(Terms) / 16 <= kThreads);
  if (const u32 byte = 16 * threadIdx.x; byte < sizeof(Terms)) {
    const Terms& terms =
        params.workspace.template query_terms<Config::kTileQueries>(record_of<Config>(memory, params, step));
    ptx::copy_piece(ptx::shared_address(&memory.terms[stage]) + byte,
                    reinterpret_cast<const char*>(&terms) + byte);
  }
}

}  // namespace foveal::sm80
