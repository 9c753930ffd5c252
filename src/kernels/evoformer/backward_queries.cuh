// dQ and the pair bias's gradient. A block owns queries and streams keys and values. Each warp adds up dS
// over its sequences in registers, which divides the traffic of the atomic sums by their number.
#pragma once

#include "kernels/evoformer/frame.cuh"

namespace foveal::evoformer {

template <class Config>
struct BackwardQueries {
  using Params = evoformer::Params;
  using Block = QueryFrame<Config>;
  using Element = typename Config::Element;
  using Scores = typename Block::Scores;

  static constexpr int kSequences = Config::kWarpSequences;
  static constexpr int kStrips = Config::kStrips;
  static_assert(!Config::kBiasGradient || kSequences == Config::kBlockSequences,
                "sums repeat only if one thread alone adds to each");

  FOVEAL_DEVICE static void run(const Params& params) {
    Block block(params);
    do {
      differentiate(params, block);
    } while (Config::kBiasGradient && block.advance());
  }

 private:
  FOVEAL_DEVICE static void differentiate(const Params& params, const Block& block) {
    typename Block::Owned q[kSequences][kStrips];
    typename Block::Owned grad_out[kSequences][kStrips];
    RowTerms<kStepColumns> terms[kSequences][kStrips];
    Block::for_each_strip([&](int i, int strip) {
      q[i][strip] = block.read_owned(params.q, i, strip);
      grad_out[i][strip] = block.read_owned(params.grad_out, i, strip);
      terms[i][strip] = {params.attention, params.workspace, block.sequence(i), block.head(),
                         block.row(strip)};
    });
    Accumulator<Config::kWidth> grad_q[kSequences][kStrips] = {};
    const PackedPairs& sums = params.pair_sums;
    const i64 plane =
        sums.planes.index({.outer = block.sequence(0).outer, .inner = block.chain()}, block.head());
    PairSquare<float>* own_sums = sums.strip<float>(plane, block.first_strip());

    block.stream_keys(params, [&](const typename Block::Chunk& chunk) {
      Scores pair_bias[kStrips];
      block.read_pair_bias(pair_bias, chunk);
      Scores grad_pairs[kStrips] = {};
      FOVEAL_UNROLL
      for (int i = 0; i < kSequences; ++i) {
        const auto& tile = chunk.stage.tiles[block.seat(i)];
        Scores scores[kStrips];
        block.compute_logits(scores, q[i], pair_bias, chunk, i);
        Scores grad_scores[kStrips];
        FOVEAL_UNROLL
        for (int strip = 0; strip < kStrips; ++strip)
          start_at_minus_mean(grad_scores[strip], terms[i][strip]);
        add_product_with_rows(grad_scores, grad_out[i], tile, chunk.column, Config::kWidth);

        Operand<Element, Config::kChunkColumns> grad_dots[kStrips];
        FOVEAL_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          make_probabilities(scores[strip], 1, terms[i][strip]);
          grad_scores[strip].for_each([&](float& value, int half, int slot) {
            value *= scores[strip](half, slot);
            grad_pairs[strip](half, slot) = i == 0 ? value : grad_pairs[strip](half, slot) + value;
          });
          grad_dots[strip] = to_operand<Element>(grad_scores[strip]);
        }
        add_product_with_columns(grad_q[i], grad_dots, tile, chunk.column, 0);
      }
      if constexpr (Config::kBiasGradient)
        add(own_sums + chunk.step * sums.squares_in_step() + chunk.column / 16, grad_pairs);
    });

    Block::for_each_strip([&](int i, int strip) {
      grad_q[i][strip].scale(params.attention.score.scale);
      block.store_owned(params.grad_q, i, strip, grad_q[i][strip]);
    });
  }

  FOVEAL_DEVICE static void add(PairSquare<float>* squares, const Scores (&gradient)[kStrips]) {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      FOVEAL_UNROLL
      for (int piece = 0; piece < Config::kChunkColumns / 8; ++piece) {
        PairSquare<float>& square = squares[strip * PackedPairs::kSquaresInStrip + piece / 2];
        ptx::add_four_to_global(square.pieces[piece % 2][ptx::lane()], gradient[strip].values + 4 * piece);
      }
    }
  }
};

}  // namespace foveal::evoformer
