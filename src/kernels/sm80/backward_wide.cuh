// All three gradients for heads so wide that a warp cannot hold whole rows of dK and dV. A block of eight
// warps owns 64 keys and streams 64 queries at a time.
//
// P^T and dS^T go through shared memory, so that each product can be cut among the warps in its own way:
//
//   S^T, dP^T    16 keys by 32 queries
//   dK, dV       32 keys by a quarter of the channels
//   dQ           32 queries by 64 channels
#pragma once

#include "kernels/global_sums.cuh"
#include "kernels/key_gradients.cuh"
#include "kernels/probabilities.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/sm80/products.cuh"
#include "kernels/sm80/query_stream.cuh"

namespace foveal::sm80 {

template <class Config>
class BackwardWide {
 public:
  using Params = BackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    Frame<Config>::template for_each_item<Memory>(params, [&](Memory& memory, const Work& work) {
      BackwardWide item(params, memory);
      if (work.steps > 0) item.accumulate();
      item.store();
    });
  }

 private:
  using Element = typename Config::Element;
  using Multiply = Products<Config>;

  static constexpr int kTile = 64;
  static constexpr int kHalf = kTile / 2;
  static constexpr int kStrips = kHalf / kWarpRows;
  static_assert(Config::kTileKeys == kTile && Config::kTileQueries == kTile && Config::kStagesOwned);
  static_assert(Frame<Config>::kThreads == 8 * ptx::kWarpSize);

  using KTile = OwnedTile<Config, 0, Config::kHeadSize>;
  using Square = SharedTile<Element, kTile, kTile>;

  /// Tiles are filled with zeros to whole panels, which makes a quarter a multiple of 16.
  template <int kSize>
  using Quarter = Accumulator<round_up(kSize, 64) / 4>;

  struct Memory : KTile, OwnedTile<Config, 1, Config::kValueSize> {
    Square weights;
    Square grad_dots;
    SharedTile<Element, kTile, Config::kHeadSize> q[Config::kStages];
    SharedTile<Element, kTile, Config::kValueSize> grad_out[Config::kStages];
    QueryTerms<kTile> terms[Config::kStages];
    Control control;
  };

  FOVEAL_DEVICE BackwardWide(const Params& params, Memory& memory) : params_(params), memory_(memory) {}

  FOVEAL_DEVICE void accumulate() {
    const OwnedRows<Config, 0, Config::kHeadSize> k(memory_, params_.k, work_);
    const OwnedRows<Config, 1, Config::kValueSize> v(memory_, params_.v, work_);
    const auto load = [&](Step step, int stage) { load_queries<Config>(memory_, params_, step, stage); };
    const auto use = [&](Step step, int stage) {
      fill_squares(k, v, step, stage);
      __syncthreads();
      add_quarter(grad_v_, memory_.weights, memory_.grad_out[stage]);
      add_quarter(grad_k_, memory_.grad_dots, memory_.q[stage]);
    };
    Frame<Config>::stream(memory_.control, params_.attention, load, use,
                          [&](Step step) { add_grad_q(step); });
  }

  template <class K, class V>
  FOVEAL_DEVICE void fill_squares(const K& k, const V& v, Step step, int stage) const {
    const Attention& attention = params_.attention;
    const int row = Frame<Config>::warp_row() + row_in_warp();
    const int first_query = ptx::warp_index() / 4 * kHalf;
    const ColumnTerms terms(memory_.terms[stage], first_query);
    TileRules<Config, true, kHalf> rules(attention, work_.sequence, step.head, work_.first_row + row);
    step.first_row += first_query;
    rules.prepare(step);

    Accumulator<kHalf> scores{};
    Multiply::add_dots(&scores, k, memory_.q[stage], first_query);
    rules.make_logits(scores);
    make_probabilities(scores, logit_unit<Config>(attention), terms);

    Accumulator<kHalf> grad_scores{};
    Multiply::add_dots(&grad_scores, v, memory_.grad_out[stage], first_query);
    rules.differentiate_softmax(grad_scores, scores, terms);
    rules.add_bias_gradients(grad_scores, params_.workspace.bias_sums);
    rules.differentiate_score(grad_scores);
    share(memory_.grad_dots, row, first_query, Multiply::weights(grad_scores));
    rules.drop(scores);
    share(memory_.weights, row, first_query, Multiply::weights(scores));
  }

  template <int kChannels, class Tile>
  FOVEAL_DEVICE void add_quarter(Accumulator<kChannels> (&sums)[kStrips], const Square& square,
                                 const Tile& tile) const {
    const Operand<Element, kTile> rows[] = {square.read_rows(first_row_),
                                            square.read_rows(first_row_ + kWarpRows)};
    add_product_with_columns(sums, rows, tile, 0, quarter_ * kChannels);
  }

  FOVEAL_DEVICE void add_grad_q(Step step) const {
    const int first_channel = quarter_ * GradQSums::kColumns;
    if (first_channel >= Config::kHeadSize) return;
    const Square& square = memory_.grad_dots;
    const Operand<Element, kTile> grad_dots[] = {square.read_columns(first_row_),
                                                 square.read_columns(first_row_ + kWarpRows)};
    const i64 first_sums =
        i64{record_of<Config>(memory_, params_, step)} * GradQSums::in_record(Config::kHeadSize);
    GradQSums::WarpRows* sums = params_.workspace.grad_q_sums[first_sums + quarter_ / 2].warps +
                                (quarter_ % 2 * kTile + first_row_) / kWarpRows;
    // All 64 channels at once would not fit in registers.
    constexpr int kAtOnce = 32;
    FOVEAL_UNROLL
    for (int channel = 0; channel < GradQSums::kColumns; channel += kAtOnce) {
      Accumulator<kAtOnce> grad_q[kStrips] = {};
      add_product_with_columns(grad_q, grad_dots, static_cast<KTile&>(memory_).tile, 0,
                               first_channel + channel);
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        FOVEAL_UNROLL
        for (int i = 0; i < kAtOnce; i += 8)
          add_to_sums(sums[strip].values[(channel + i) / 8], grad_q[strip].group(i));
      }
    }
  }

  FOVEAL_DEVICE void store() {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      grad_k_[strip].scale(params_.attention.score.scale);
      grad_v_[strip].scale(dropout_gain<Config>(params_.attention));
      store_key_gradients<Config>(params_.key_gradients, work_,
                                  first_row_ + strip * kWarpRows + row_in_warp(), grad_k_[strip],
                                  grad_v_[strip], quarter_);
    }
  }

  const Params& params_;
  Memory& memory_;
  const Work& work_ = memory_.control.work;
  /// This warp's share of each gradient.
  int first_row_ = ptx::warp_index() % 2 * kHalf;
  int quarter_ = ptx::warp_index() / 2;
  Quarter<Config::kHeadSize> grad_k_[kStrips] = {};
  Quarter<Config::kValueSize> grad_v_[kStrips] = {};
};

}  // namespace foveal::sm80
