// The first kernel of Hopper's Evoformer backward. Each warp makes 16 queries' QueryValues, from their LSE
// and delta = rowsum(dO * O). The dQ kernel could do this itself, but all its blocks would wait for memory at
// once.
#pragma once

#include "kernels/backward/delta.cuh"
#include "kernels/backward/query_stats.cuh"
#include "kernels/families/sm90/evoformer/params.h"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/scores/packed_biases.cuh"

namespace foveal::sm90 {

template <class Config>
concept QueryValuesConfig = requires {
  typename Config::Element;  // dO's dtype.
  typename Config::Out;      // O's dtype.
};

template <QueryValuesConfig Config>
struct MakeQueryValues {
  using Params = QueryValuesParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::release_next_kernel();
    if (!params.reads_only_inputs) ptx::await_previous_kernel();
    Unravel<int> unravel{ptx::block_index() * passes::kWarps + ptx::warp_index()};
    const int head = unravel(params.heads);
    const int row = kWarpRows * unravel(params.strips) + row_in_warp();
    rules::Sequence sequence{.batch = unravel.rest, .queries = {0, params.sequences.queries.rows}};
    if (sequence.batch >= params.sequences.batch_size) return;
    sequence.inner = unravel(params.inner_size);
    sequence.outer = unravel.rest;

    EightOutputs<Out> out[2] = {};
    EightChannels<Element> grad_out[2] = {};
    const TermSources& sources = params.sources;
    const int channel = 8 * lane_in_quad();
    FOVEAL_UNROLL
    for (int i = 0; i < 2 && channel < sources.out.width; ++i) {
      const int query = lesser(row + 8 * i, sequence.queries.length - 1);
      out[i].rounded.load(sources.out.row<Out>(sequence, head, query) + channel);
      grad_out[i].load(sources.grad_out.row<Element>(sequence, head, query) + channel);
      if (sizeof(Out) == 2 && sources.residual.data != nullptr)
        out[i].residuals = *reinterpret_cast<const Vector<u32, 2>*>(
            sources.residual.row<unsigned char>(sequence, head, query) + channel);
    }
    const QueryStats stats = QueryStats::read_in_quad<2>(sources, sequence, head, row);
    // All the loads are under way before the first is used.
    ptx::await_previous_kernel();
    evoformer::KeySummary& summary = params.tables.summaries[sequence.batch * params.heads + head];
    const bool is_extreme = summary.is_extreme;
    const u32 large = large_rows(params.tables, params.pair_bias, sequence, head, row / kWarpRows,
                                 ptx::lane(), ptx::kWarpSize);
    float deltas[2] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < 2; ++i)
      out[i].template add_products<false>(grad_out[i], {}, deltas[i]), deltas[i] = quad_sum(deltas[i]);

    // From here a lane has one row, like its stats, and one of that row's two addends.
    const int half = lane_in_quad() % 2;
    const bool of_delta = lane_in_quad() >= 2;
    OneQueryTerms terms = stats.terms(half == 0 ? deltas[0] : deltas[1]);
    const bool is_large = (ptx::or_in_warp(large) & evoformer::FailedRows::bit(row_in_warp(), 0, half)) != 0;
    if ((is_extreme || is_large) && terms.row_max == 0) terms.row_max = kCarefulMark;
    const bool careful = terms.row_max != 0;
    if (careful) summary.live_steps = evoformer::KeySummary::all_steps(params.pair_bias.steps);
    // Padding has an infinite LSE, whose last terms would be NaN.
    const float addend =
        of_delta ? terms.delta : lesser(terms.scaled_lse * (kLn2 * params.per_scale), 0x1p100F);

    QueryValues& values = params.values.at(sequence, head, row / evoformer::kStepColumns);
    const int query = row % evoformer::kStepColumns + 8 * half;
    values.addends[of_delta].rows[query] =
        careful && !of_delta ? evoformer::AddendRow{} : evoformer::query_addend(-addend, !of_delta);
    if (!of_delta) values.terms.set(query, terms);
    reinterpret_cast<bool*>(values.terms.huge_strips)[query / kWarpRows] = ptx::any_lane(careful);
  }

 private:
  using Element = typename Config::Element;
  using Out = typename Config::Out;

  /// A row max that changes no score.
  static constexpr float kCarefulMark = 1e-30F;
};

}  // namespace foveal::sm90
