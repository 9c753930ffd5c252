// The dQ kernel, for Config::kChannels of dQ. A block owns a tile of queries. It repeats two products of the
// dK/dV kernel, but it sums in registers and in a fixed order, with no fp32 buffer.
#pragma once

#include "kernels/backward/epilogue.cuh"
#include "kernels/backward/probabilities.cuh"
#include "kernels/backward/row_sums.cuh"
#include "kernels/families/sm80/config.cuh"
#include "kernels/families/sm80/key_stream.cuh"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/products.cuh"

namespace foveal::sm80 {

template <DqConfig Config>
class BackwardDq {
 public:
  using Params = BackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    Skeleton<Config>::template for_each_item<Memory>(params, [&](Memory& memory, const Work& work) {
      const int row = work.first_row + Skeleton<Config>::warp_row() + row_in_warp();
      GradQ grad_q{};
      RowSums<Config> row_sums;
      if (work.steps > 0) accumulate(params, memory, row, grad_q, row_sums);
      row_sums.store(params.attention, params.workspace, params.grad_lse, work, row - work.first_row);
      store_query_gradients<Config>(params, work, row - work.first_row, grad_q);
    });
  }

 private:
  using Multiply = Products<Config>;
  using GradQ = Accumulator<Config::kChannels>;
  static_assert(Config::kStrips == 1);

  struct Memory : OwnedTile<Config, 0, Config::kHeadSize>, OwnedTile<Config, 1, Config::kValueSize> {
    KeyStream<Config> keys;
    Control control;
  };

  FOVEAL_DEVICE static void accumulate(const Params& params, Memory& memory, int row, GradQ& grad_q,
                                       RowSums<Config>& row_sums) {
    const Attention& attention = params.attention;
    const Work& work = memory.control.work;
    const OwnedRows<Config, 0, Config::kHeadSize> q(memory, params.q, work);
    const OwnedRows<Config, 1, Config::kValueSize> grad_out(memory, params.grad_out, work);
    const RowTerms<Config::kTermsQueries> terms(attention, params.workspace, work.sequence, work.head, row);
    Carry<Config::kChannels> carry;
    memory.keys.for_each_step(params, memory.control, [&](Step step, const auto& k, const auto& v, int left) {
      TileRules<Config, false> rules(attention, work.sequence, work.head, row);
      rules.prepare(step);
      Accumulator<Config::kTileKeys> scores{};
      Multiply::mma_abt(&scores, q, k);  // S = Q K^T
      rules.make_logits(scores);
      make_probabilities(&scores, logit_unit<Config>(attention), terms);  // P = exp(S - LSE)

      Accumulator<Config::kTileKeys> grad_p{};
      Multiply::mma_abt(&grad_p, grad_out, v);             // dP = dO V^T
      rules.differentiate_softmax(grad_p, scores, terms);  // dS = P * (dP - delta), in place
      row_sums.differentiate_function(rules, grad_p, scores, params.workspace.captured_sums);
      rules.differentiate_score(grad_p);
      const typename Multiply::template OperandA<Config::kTileKeys> grad_s[] = {Multiply::operand_a(grad_p)};
      Multiply::mma_ab(&grad_q, grad_s, k, Config::kFirstChannel);  // dQ += dS K
      carry_over(carry, grad_q, Progress<Config::kTileKeys>{work.steps, left});
    });
  }
};

}  // namespace foveal::sm80
