// The dK/dV kernel, for the calls that backward_fused.cuh cannot take. Where dK and dV would not fit in
// registers, a launch computes some channels of one. A block owns a tile of keys and streams the queries that
// see them, for every query head of the group. It may add its share of the biases' gradients to sums in
// global memory.
//
// Scores are computed transposed (keys are rows), which leaves P^T and dS^T in registers in just the layout
// that dV += P^T dO and dK += dS^T Q need.
#pragma once

#include "kernels/backward/epilogue.cuh"
#include "kernels/backward/probabilities.cuh"
#include "kernels/families/sm80/config.cuh"
#include "kernels/families/sm80/query_stream.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/if_present.h"
#include "kernels/tiles/products.cuh"

namespace foveal::sm80 {

template <DkDvConfig Config>
class BackwardDkDv {
 public:
  using Params = BackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    Skeleton<Config>::template for_each_item<Memory>(params, [&](Memory& memory, const Work& work) {
      BackwardDkDv item(params, memory);
      if (work.steps > 0) item.accumulate();
      // Epilogue: dK *= scale, dV /= 1 - dropout_p
      item.grad_k_.scale(params.attention.score.scale);
      item.grad_v_.scale(dropout_gain<Config>(params.attention));
      store_key_gradients<Config>(params.key_gradients, work, item.row_in_tile_, item.grad_k_, item.grad_v_);
    });
  }

 private:
  using Element = typename Config::Element;
  using Multiply = Products<Config>;

  static constexpr int kQueries = Config::kTileQueries;
  static_assert(Config::kStrips == 1);

  using Scores = Accumulator<kQueries>;
  using OperandA = typename Multiply::template OperandA<kQueries>;

  struct Memory : OwnedTile<Config, 0, Config::kHeadSize>,
                  IfPresent<Config::kGradK, OwnedTile<Config, 1, Config::kValueSize>> {
    SharedTile<Element, kQueries, Config::kHeadSize> q[Config::kStages];
    SharedTile<Element, kQueries, Config::kValueSize> grad_out[Config::kStages];
    QueryTerms<kQueries> terms[Config::kStages];
    Control control;
  };

  FOVEAL_DEVICE BackwardDkDv(const Params& params, Memory& memory) : params_(params), memory_(memory) {}

  FOVEAL_DEVICE void accumulate() {
    const Attention& attention = params_.attention;
    const OwnedRows<Config, 0, Config::kHeadSize> k(memory_, params_.k, work_);
    const auto v = own_values();
    const auto load = [&](Step step, int stage) { load_queries<Config>(memory_, params_, step, stage); };
    Carry<Config::kKeyChannels> carry_k;
    Carry<Config::kValueChannels> carry_v;
    Skeleton<Config>::stream(memory_.control, attention, load, [&](Step step, int stage, int left) {
      const ColumnTerms terms(memory_.terms[stage]);
      TileRules<Config, true> rules(attention, work_.sequence, step.head, work_.first_row + row_in_tile_);
      rules.prepare(step);
      Scores scores{};
      Multiply::mma_abt(&scores, k, memory_.q[stage]);  // S^T = K Q^T
      rules.make_logits(scores);
      make_probabilities(&scores, logit_unit<Config>(attention), terms);  // P^T = exp(S^T - LSE)

      OperandA grad_s[1];
      if constexpr (Config::kGradK) {
        Scores grad_p{};
        Multiply::mma_abt(&grad_p, v, memory_.grad_out[stage]);  // dP^T = V dO^T
        rules.differentiate_softmax(grad_p, scores, terms);      // dS^T = P^T * (dP^T - delta), in place
        rules.differentiate_function(grad_p, params_.workspace.captured_sums);
        rules.add_bias_gradients(grad_p, params_.workspace.bias_sums);
        rules.differentiate_score(grad_p);
        grad_s[0] = Multiply::operand_a(grad_p);
      }
      if constexpr (Config::kGradV) {
        rules.drop(scores);
        const OperandA p[] = {Multiply::operand_a(scores)};
        Multiply::mma_ab(&grad_v_, p, memory_.grad_out[stage], Config::kFirstChannel);  // dV += P^T dO
      }
      if constexpr (Config::kGradK)
        Multiply::mma_ab(&grad_k_, grad_s, memory_.q[stage], Config::kFirstChannel);  // dK += dS^T Q
      const Progress<kQueries> progress{work_.steps, left};
      if constexpr (Config::kGradK) carry_over(carry_k, grad_k_, progress);
      if constexpr (Config::kGradV) carry_over(carry_v, grad_v_, progress);
    });
  }

  /// dV alone needs no V.
  [[nodiscard]] FOVEAL_DEVICE auto own_values() const {
    if constexpr (Config::kGradK) {
      return OwnedRows<Config, 1, Config::kValueSize>(memory_, params_.v, work_);
    } else {
      return nullptr;
    }
  }

  const Params& params_;
  Memory& memory_;
  const Work& work_ = memory_.control.work;
  int row_in_tile_ = Skeleton<Config>::warp_row() + row_in_warp();
  Accumulator<Config::kKeyChannels> grad_k_{};
  Accumulator<Config::kValueChannels> grad_v_{};
};

}  // namespace foveal::sm80
