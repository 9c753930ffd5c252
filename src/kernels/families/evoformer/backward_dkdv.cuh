// The dK/dV kernel, which also sums the key bias's gradient. A block owns keys and streams queries and dO, so
// scores are transposed, and a key's gradient is the sum of its row.
#pragma once

#include "kernels/families/evoformer/config.cuh"
#include "kernels/families/evoformer/skeleton.cuh"

namespace foveal::evoformer {

template <AttentionConfig Config>
struct BackwardDkDv {
  using Params = evoformer::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    const Block block(params);
    Keys keys[Config::kWarpSequences];
    const auto read_keys = [&] {
      Block::for_each_strip([&](int i, int strip) { keys[i].read(params, block, i, strip); });
    };
    const auto find_terms = [&](const rules::Sequence& sequence) {
      const int record = BackwardWorkspace::record<kStepColumns>(params.attention, sequence, block.head(), 0);
      return &params.workspace.query_terms<kStepColumns>(record);
    };
    block.stream(params.q, params.term_sources.grad_out, find_terms, params.attention.query_heads, read_keys,
                 [&](const Chunk& chunk) {
                   FOVEAL_UNROLL
                   for (int i = 0; i < Config::kWarpSequences; ++i) {
                     const Terms terms(chunk.stage.columns[block.stage_slot(i)], chunk.column);
                     terms.any_huge() ? keys[i].template accumulate<true>(block, chunk, i, terms)
                                      : keys[i].template accumulate<false>(block, chunk, i, terms);
                   }
                 });

    Block::for_each_strip([&](int i, int strip) { keys[i].store(params, block, i, strip); });
  }

 private:
  using Block = Skeleton<Config, QueryTerms<kStepColumns>>;
  using Chunk = typename Block::Chunk;
  using Scores = typename Block::Scores;
  using Terms = ColumnTerms<kStepColumns>;
  using Element = typename Config::Element;

  static constexpr int kStrips = Config::kStrips;

  /// A warp's rows of one sequence.
  struct Keys {
    typename Block::Owned k[kStrips];
    typename Block::Owned v[kStrips];
    float bias[kStrips][2];
    Accumulator<Config::kWidth> grad_k[kStrips] = {};
    Accumulator<Config::kWidth> grad_v[kStrips] = {};
    /// Over this thread's columns only.
    float grad_bias[kStrips][2] = {};

    FOVEAL_DEVICE void read(const Params& params, const Block& block, int index, int strip) {
      k[strip] = block.read_owned(params.k, index, strip);
      v[strip] = block.read_owned(params.v, index, strip);
      const KeyBias* steps = params.key_bias.plane(block.sequence(index), block.head());
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = lesser(block.row(strip) + 8 * half, params.key_bias.steps * kStepColumns - 1);
        bias[strip][half] =
            steps[key / kStepColumns].values[QueryTerms<kStepColumns>::position(key % kStepColumns)];
      }
    }

    template <bool kHuge>
    FOVEAL_DEVICE void accumulate(const Block& block, const Chunk& chunk, int index, const Terms& terms) {
      const auto& tile = chunk.stage.tiles[block.stage_slot(index)];
      Scores scores[kStrips] = {};
      Scores grad_p[kStrips] = {};
      add_product_with_rows(scores, k, tile, chunk.column, 0);               // S^T = K Q^T
      add_product_with_rows(grad_p, v, tile, chunk.column, Config::kWidth);  // dP^T = V dO^T
      Scores pair_bias[kStrips];
      block.read_pair_bias(pair_bias, chunk);

      Operand<Element, Config::kChunkColumns> p[kStrips];
      Operand<Element, Config::kChunkColumns> grad_s[kStrips];
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        make_logits<Config, Config::kHasPairBias>(scores[strip], block.attention(), pair_bias[strip],
                                                  [&](int half, int /*slot*/) { return bias[strip][half]; });
        // P^T = exp(S^T - LSE), dS^T = P^T * (dP^T - delta)
        Scores grad_scores = differentiate_softmax<kHuge>(scores[strip], grad_p[strip], terms);
        grad_scores.for_each([&](float value, int half, int /*slot*/) { grad_bias[strip][half] += value; });
        p[strip] = to_operand<Element>(scores[strip]);
        grad_s[strip] = to_operand<Element>(grad_scores);
      }
      add_product_with_columns(grad_v, p, tile, chunk.column, Config::kWidth);  // dV += P^T dO
      add_product_with_columns(grad_k, grad_s, tile, chunk.column, 0);          // dK += dS^T Q
    }

    FOVEAL_DEVICE void store(const Params& params, const Block& block, int index, int strip) {
      grad_k[strip].scale(params.attention.score.scale);
      block.store_owned(params.grad_k, index, strip, grad_k[strip]);
      block.store_owned(params.grad_v, index, strip, grad_v[strip]);
      if constexpr (Config::kBiasGradient) {
        store_key_sums(params.key_sums, params.attention, block.sequence(index), block.head(),
                       block.row(strip), grad_bias[strip]);
      }
    }
  };
};

}  // namespace foveal::evoformer
