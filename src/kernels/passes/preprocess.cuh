// The backward's preprocess. Each block fills in one record of the workspace: delta = rowsum(dO * O) and the
// scaled LSE of each query, and zeros for the sums of dQ.
#pragma once

#include "kernels/backward/delta.cuh"
#include "kernels/backward/query_stats.cuh"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class Config>
concept PreprocessConfig = DeltaConfig<Config> && requires {
  int{Config::kTileQueries};  // The queries in a record of the backward workspace.
  int{Config::kGradQSums};    // The GradQSums in a record.
};

template <PreprocessConfig Config>
struct Preprocess {
  using Params = PreprocessParams;

  static constexpr int kQueries = Config::kTileQueries;
  using Place = NumberedTile;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::release_next_kernel();
    if (!params.reads_only_inputs) ptx::await_previous_kernel();
    fill_record(params, ptx::block_index());
    if (ptx::block_index() > 0) return;
    FOVEAL_NO_UNROLL
    for (i64 piece = ptx::thread_index(); piece < params.cleared.count; piece += kThreads)
      static_cast<FourWords*>(params.cleared.data)[piece] = {};
    // Whatever follows this kernel must follow the previous one too.
    ptx::await_previous_kernel();
  }

 private:
  static constexpr int kRows = ceil_div(kQueries, 8 * kWarps);
  static_assert(kRows <= 2 && kQueries % (8 * kRows) == 0);

  FOVEAL_DEVICE static void fill_record(const Params& params, int record) {
    const Place place(params.attention, kQueries, record);
    if (!place.exists()) return;
    if (params.workspace.fused_passes.groups != nullptr && set_up_fused_passes(params, place, record)) return;
    QueryTerms<kQueries>& terms = params.workspace.query_terms<kQueries>(record);

    // A quad multiplies kRows rows together, and one of its lanes makes each row's terms.
    const int first = ptx::warp_index() * 8 * kRows + row_in_warp();
    const int own = first + 8 * lane_in_quad();
    const bool has_row = lane_in_quad() < kRows && own < kQueries;
    const QueryStats stats = has_row ? QueryStats::read_in_quad<kRows>(params.sources, place.sequence,
                                                                       place.head, place.first_row + first)
                                     : QueryStats{};
    float deltas[kRows] = {};
    if (first < kQueries)
      compute_deltas<Config, 40>(deltas, params.sources, params.attention.dropout, place.sequence, place.head,
                                 place.first_row + first);
    if (params.workspace.grad_q_sums != nullptr)
      clear(params.workspace.grad_q_sums + i64{record} * Config::kGradQSums);

    if (has_row) terms.set(own, stats.terms(lane_in_quad() == 0 ? deltas[0] : deltas[kRows - 1]));
    const int any_huge = __syncthreads_or(static_cast<int>(stats.is_huge()));
    if (ptx::thread_index() == 0) terms.set_any_huge(any_huge != 0);
  }

  /// Clears this record's share of the FusedPassState, and tells whether the record is left to the fused
  /// preprocess.
  FOVEAL_DEVICE static bool set_up_fused_passes(const Params& params, const Place& place, int record) {
    const Attention& attention = params.attention;
    const FusedPassState& state = params.workspace.fused_passes;
    const int group = FusedPassState::group(attention.query_heads / attention.group_size,
                                            place.sequence.batch, place.head / attention.group_size);
    if (ptx::thread_index() == 0) {
      state.postprocessed[record] = 0;
      if (place.first_row == 0 && place.head % attention.group_size == 0) state.groups[group] = {};
      if (record == 0) *state.claimed = 0;
    }
    return group >= state.preprocessed_groups;
  }

  FOVEAL_DEVICE static void clear(GradQSums* sums) {
    auto* pieces = reinterpret_cast<Vector<float, 4>*>(sums);
    FOVEAL_UNROLL
    for (u32 i = 0; i < Config::kGradQSums * sizeof(GradQSums) / 16; i += kThreads)
      pieces[i + threadIdx.x] = {};
  }
};

}  // namespace foveal::passes
