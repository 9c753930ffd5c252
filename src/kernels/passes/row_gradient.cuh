// Gradients to which each query adds one number: that of the sinks, and that of a bias
// which is the same for all keys. One block sums one element, in a fixed order.
//
// A sink's gradient is -P_sink * delta, like that of any key whose value is 0. Adding one number to every
// logit, the sink's too, changes only the LSE. So such a bias's gradient is the LSE's, less the sink's; see
// rules::key_constant_gradient. After a score function that no longer holds, and it is the sum of dS.
#pragma once

#include "kernels/backward/probabilities.cuh"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class Config>
concept RowGradientConfig = requires {
  typename Config::Result;    // The gradient's dtype.
  int{Config::kThreads};      // In a block.
  int{Config::kTileQueries};  // The queries in a record of the backward workspace.
};

template <RowGradientConfig Config>
struct RowGradient {
  using Params = RowGradientParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::BroadcastShape& shape = params.shape;
    const rules::Sequences& sequences = params.attention.sequences;
    Unravel<u32> unravel{blockIdx.x};
    const int query = unravel(shape.queries);
    const int head = unravel(shape.heads);
    const int inner = unravel(shape.inner);
    const int outer = unravel(shape.outer);

    // What this element is broadcast over. `together` threads take the rows of one such member.
    const int heads = params.attention.query_heads / shape.heads;
    const int inners = sequences.inner_size / shape.inner;
    const i64 members = i64{heads} * inners * (sequences.batch_size / sequences.inner_size / shape.outer);
    const int together = shape.queries > 1 ? 1 : members >= kWarpCount ? ptx::kWarpSize : Config::kThreads;
    double sum = has_any_fault(params.state) ? ptx::not_a_number() : 0;
    for (i64 member = ptx::thread_index() / together; member < members;
         member += Config::kThreads / together) {
      Unravel<u64> offset{static_cast<u64>(member)};
      const int member_head = head + offset(heads);
      const int member_inner = inner + offset(inners);
      const auto sequence =
          sequences[(outer + static_cast<int>(offset.rest)) * sequences.inner_size + member_inner];
      const int end =
          shape.queries == 1 ? sequence.queries.length : lesser(query + 1, sequence.queries.length);
#pragma unroll 4
      for (int row = query + ptx::thread_index() % together; row < end; row += together) {
        sum += gradient_of_row(params, sequence, member_head, row);
      }
    }

    const float total = block_sum(static_cast<float>(sum));
    if (ptx::thread_index() != 0) return;
    const BroadcastTensor& gradient = params.gradient;
    gradient.head<Result>({.outer = outer, .inner = inner}, head)[query * gradient.strides.query] =
        ptx::narrow<Result>(total);
  }

 private:
  static constexpr int kQueries = Config::kTileQueries;
  static constexpr int kWarpCount = Config::kThreads / ptx::kWarpSize;

  FOVEAL_DEVICE static float gradient_of_row(const Params& params, const rules::Sequence& sequence, int head,
                                             int row) {
    const Attention& attention = params.attention;
    const BackwardWorkspace& workspace = params.workspace;
    const int record = BackwardWorkspace::record<kQueries>(attention, sequence, head, row);
    const OneQueryTerms terms = workspace.query_terms<kQueries>(record).of(row % kQueries);
    const float sink_p = sink_probability(attention, head, terms);
    if (params.of_sinks) return -sink_p * terms.delta;

    if (terms.scaled_lse == ptx::infinity()) return 0;
    const float row_sum =
        workspace.row_sums == nullptr ? 0 : workspace.row_sum<kQueries>(attention, sequence, head, row);
    if (params.has_score_function) return row_sum;
    return rules::key_constant_gradient(sink_p, terms.delta,
                                        grad_lse_of(params.grad_lse, sequence, head, row), row_sum);
  }

  FOVEAL_DEVICE static float block_sum(float value) {
    __shared__ float warp_sums[kWarpCount];
    value = float_sum_in_warp(value);
    if (ptx::lane() == 0) warp_sums[ptx::thread_index() / ptx::kWarpSize] = value;
    __syncthreads();
    return float_sum_in_warp(ptx::lane() < kWarpCount ? warp_sums[ptx::lane()] : 0);
  }
};

}  // namespace foveal::passes
