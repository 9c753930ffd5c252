// dK, dV and the key bias's gradient. A block owns keys and streams queries and dO, so scores are transposed,
// and a key's gradient is the sum of its row.
#pragma once

#include "kernels/evoformer/frame.cuh"

namespace foveal::evoformer {

template <class Config>
struct BackwardKeys {
  using Params = evoformer::Params;
  using Block = Frame<Config, QueryTerms<kStepColumns>>;
  using Element = typename Config::Element;
  using Scores = typename Block::Scores;

  static constexpr int kSequences = Config::kWarpSequences;
  static constexpr int kStrips = Config::kStrips;

  FOVEAL_DEVICE static void run(const Params& params) {
    const Block block(params);
    typename Block::Owned k[kSequences][kStrips];
    typename Block::Owned v[kSequences][kStrips];
    float key_bias[kSequences][kStrips][2];
    Block::for_each_strip([&](int i, int strip) {
      k[i][strip] = block.read_owned(params.k, i, strip);
      v[i][strip] = block.read_owned(params.v, i, strip);
      const KeyBias* steps = params.key_bias.plane(block.sequence(i), block.head());
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = lesser(block.row(strip) + 8 * half, params.key_bias.steps * kStepColumns - 1);
        key_bias[i][strip][half] =
            steps[key / kStepColumns].values[QueryTerms<kStepColumns>::position(key % kStepColumns)];
      }
    });
    Accumulator<Config::kWidth> grad_k[kSequences][kStrips] = {};
    Accumulator<Config::kWidth> grad_v[kSequences][kStrips] = {};
    float grad_bias[kSequences][kStrips][2] = {};

    const auto find_terms = [&](const rules::Sequence& sequence) {
      const int record = BackwardWorkspace::record<kStepColumns>(params.attention, sequence, block.head(), 0);
      return &params.workspace.query_terms<kStepColumns>(record);
    };
    const auto accumulate = [&](const typename Block::Chunk& chunk) {
      Scores pair_bias[kStrips];
      block.read_pair_bias(pair_bias, chunk);
      FOVEAL_UNROLL
      for (int i = 0; i < kSequences; ++i) {
        const auto& tile = chunk.stage.tiles[block.seat(i)];
        const ColumnTerms terms(chunk.stage.columns[block.seat(i)], chunk.column);
        Scores scores[kStrips] = {};
        add_product_with_rows(scores, k[i], tile, chunk.column, 0);
        Scores grad_scores[kStrips];
        FOVEAL_UNROLL
        for (Scores& strip : grad_scores) start_at_minus_mean(strip, terms);
        add_product_with_rows(grad_scores, v[i], tile, chunk.column, Config::kWidth);

        Operand<Element, Config::kChunkColumns> weights[kStrips];
        Operand<Element, Config::kChunkColumns> grad_dots[kStrips];
        FOVEAL_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          block.make_logits(scores[strip], pair_bias[strip],
                            [&](int half, int /*slot*/) { return key_bias[i][strip][half]; });
          make_probabilities(scores[strip], 1, terms);
          grad_scores[strip].for_each([&](float& value, int half, int slot) {
            value *= scores[strip](half, slot);
            grad_bias[i][strip][half] += value;
          });
          weights[strip] = to_operand<Element>(scores[strip]);
          grad_dots[strip] = to_operand<Element>(grad_scores[strip]);
        }
        add_product_with_columns(grad_v[i], weights, tile, chunk.column, Config::kWidth);
        add_product_with_columns(grad_k[i], grad_dots, tile, chunk.column, 0);
      }
    };
    block.stream(params.q, params.grad_out, find_terms, params.attention.query_heads, accumulate);

    Block::for_each_strip([&](int i, int strip) {
      grad_k[i][strip].scale(params.attention.score.scale);
      block.store_owned(params.grad_k, i, strip, grad_k[i][strip]);
      block.store_owned(params.grad_v, i, strip, grad_v[i][strip]);
      if constexpr (Config::kBiasGradient) store_bias_gradient(params, block, i, strip, grad_bias[i][strip]);
    });
  }

 private:
  FOVEAL_DEVICE static void store_bias_gradient(const Params& params, const Block& block, int index,
                                                int strip, const float (&own_sums)[2]) {
    const rules::Sequence sequence = block.sequence(index);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = block.row(strip) + 8 * half;
      const float sum = quad_sum(own_sums[half]);
      if (lane_in_quad() == 0 && key < sequence.keys.length)
        params.key_sums.head(sequence, block.head())[key] = sum;
    }
  }
};

}  // namespace foveal::evoformer
