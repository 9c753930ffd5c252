// The backward pass of a block that owns a tile of keys and streams the queries that see them, for every
// query head of the group. It computes dK and dV, or some channels of one where all would not fit in
// registers, and may add its share of dQ and of the biases' gradients to sums in global memory.
//
// Scores are computed transposed (keys are rows), which leaves P^T and dS^T in registers in just the layout
// that dV += P^T dO and dK += dS^T Q need. Only dQ = dS K takes dS through shared memory.
#pragma once

#include "kernels/global_sums.cuh"
#include "kernels/if_present.h"
#include "kernels/key_gradients.cuh"
#include "kernels/probabilities.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/sm80/products.cuh"
#include "kernels/sm80/query_stream.cuh"

namespace foveal::sm80 {

template <class Config>
class BackwardKeys {
 public:
  using Params = BackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    Frame<Config>::template for_each_item<Memory>(params, [&](Memory& memory, const Work& work) {
      BackwardKeys item(params, memory);
      if (work.steps > 0) item.accumulate();
      item.grad_k_.scale(params.attention.score.scale);
      item.grad_v_.scale(dropout_gain<Config>(params.attention));
      store_key_gradients<Config>(params.key_gradients, work, item.row_in_tile_, item.grad_k_, item.grad_v_);
    });
  }

 private:
  using Element = typename Config::Element;
  using Multiply = Products<Config>;

  static constexpr int kQueries = Config::kTileQueries;
  static constexpr int kThreads = Frame<Config>::kThreads;
  static_assert(Config::kStrips == 1);
  static_assert(!Config::kGradQ || (Config::kStagesOwned && kThreads == GradQSums::kWarps * ptx::kWarpSize));

  using Scores = Accumulator<kQueries>;
  using Weights = typename Multiply::template Weights<kQueries>;
  using KTile = OwnedTile<Config, 0, Config::kHeadSize>;

  struct SharedGradDots {
    SharedTile<Element, Config::kTileKeys, kQueries> grad_dots;
  };

  struct Memory : KTile,
                  IfPresent<Config::kGradK, OwnedTile<Config, 1, Config::kValueSize>>,
                  IfPresent<Config::kGradQ, SharedGradDots> {
    SharedTile<Element, kQueries, Config::kHeadSize> q[Config::kStages];
    SharedTile<Element, kQueries, Config::kValueSize> grad_out[Config::kStages];
    QueryTerms<kQueries> terms[Config::kStages];
    Control control;
  };

  FOVEAL_DEVICE BackwardKeys(const Params& params, Memory& memory) : params_(params), memory_(memory) {}

  FOVEAL_DEVICE void accumulate() {
    const Attention& attention = params_.attention;
    const OwnedRows<Config, 0, Config::kHeadSize> k(memory_, params_.k, work_);
    const auto v = own_values();
    const auto load = [&](Step step, int stage) { load_queries<Config>(memory_, params_, step, stage); };
    Frame<Config>::stream(memory_.control, attention, load, [&](Step step, int stage) {
      const ColumnTerms terms(memory_.terms[stage]);
      TileRules<Config, true> rules(attention, work_.sequence, step.head, work_.first_row + row_in_tile_);
      rules.prepare(step);
      Scores scores{};
      Multiply::add_dots(&scores, k, memory_.q[stage]);
      rules.make_logits(scores);
      make_probabilities(scores, logit_unit<Config>(attention), terms);

      Weights grad_dots[1];
      if constexpr (Config::kGradK) {
        Scores grad_scores{};
        Multiply::add_dots(&grad_scores, v, memory_.grad_out[stage]);
        rules.differentiate_softmax(grad_scores, scores, terms);
        rules.add_bias_gradients(grad_scores, params_.workspace.bias_sums);
        rules.differentiate_score(grad_scores);
        grad_dots[0] = Multiply::weights(grad_scores);
      }
      if constexpr (Config::kGradQ) share(memory_.grad_dots, row_in_tile_, 0, grad_dots[0]);
      if constexpr (Config::kGradV) {
        rules.drop(scores);
        const Weights weights[] = {Multiply::weights(scores)};
        Multiply::add_weighted(&grad_v_, weights, memory_.grad_out[stage], Config::kFirstChannel);
      }
      if constexpr (Config::kGradK)
        Multiply::add_weighted(&grad_k_, grad_dots, memory_.q[stage], Config::kFirstChannel);
      if constexpr (Config::kGradQ) add_grad_q(step);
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

  /// Each warp takes the 16 queries and 64 channels that GradQSums gives it.
  FOVEAL_DEVICE void add_grad_q(Step step) const {
    __syncthreads();
    const int warp = ptx::warp_index();
    const int first_query = GradQSums::first_row(kQueries, warp / 4) + warp % 4 * kWarpRows;
    const Operand<Element, Config::kTileKeys> grad_dots[] = {memory_.grad_dots.read_columns(first_query)};
    Accumulator<GradQSums::kColumns> grad_q{};
    add_product_with_columns(&grad_q, grad_dots, static_cast<KTile&>(memory_).tile, 0,
                             GradQSums::first_column(kQueries, warp / 4));
    GradQSums::WarpRows& sums =
        params_.workspace.grad_q_sums[record_of<Config>(memory_, params_, step)].warps[warp];
    FOVEAL_UNROLL
    for (int i = 0; i < GradQSums::kColumns / 8; ++i) add_to_sums(sums.values[i], grad_q.group(8 * i));
  }

  const Params& params_;
  Memory& memory_;
  const Work& work_ = memory_.control.work;
  int row_in_tile_ = Frame<Config>::warp_row() + row_in_warp();
  Accumulator<Config::kKeyChannels> grad_k_{};
  Accumulator<Config::kValueChannels> grad_v_{};
};

}  // namespace foveal::sm80
