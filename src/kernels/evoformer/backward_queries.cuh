// dQ and the pair bias's gradient. A block owns queries and streams keys and values. Each warp adds up dS
// over its sequences in registers, which divides the traffic of the atomic sums by their number.
#pragma once

#include "kernels/evoformer/frame.cuh"

namespace foveal::evoformer {

template <class Config>
class BackwardQueries {
 public:
  using Params = evoformer::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    Block block(params);
    do {
      BackwardQueries(params, block).compute();
    } while (Config::kChained && block.advance());
  }

 private:
  using Block = QueryFrame<Config>;
  using Chunk = typename Block::Chunk;
  using Scores = typename Block::Scores;
  using Element = typename Config::Element;

  static constexpr int kSequences = Config::kWarpSequences;
  static constexpr int kStrips = Config::kStrips;
  static_assert(!Config::kChained || kSequences == Config::kBlockSequences,
                "sums repeat only if one thread alone adds to each");

  FOVEAL_DEVICE BackwardQueries(const Params& params, const Block& block) : params_(params), block_(block) {
    Block::for_each_strip([&](int i, int strip) {
      q_[i][strip] = block.read_owned(params.q, i, strip);
      grad_out_[i][strip] = block.read_owned(params.grad_out, i, strip);
      terms_[i][strip] = {params.attention, params.workspace, block.sequence(i), block.head(),
                          block.row(strip)};
    });
  }

  FOVEAL_DEVICE void compute() {
    const PackedPairs& sums = params_.pair_sums;
    const i64 plane =
        sums.planes.index({.outer = block_.sequence(0).outer, .inner = block_.chain()}, block_.head());
    PairSquare<float>* own_sums = sums.strip<float>(plane, block_.first_strip());
    bool huge = false;
    block_.stream_keys(params_, [&](const Chunk& chunk) {
      // Asking any earlier would wait for the terms before the first copies have begun.
      if (chunk.step == 0)
        Block::for_each_strip([&](int i, int strip) { huge |= terms_[i][strip].any_huge(); });
      PairSquare<float>* squares = own_sums + chunk.step * sums.squares_in_step() + chunk.column / 16;
      huge ? accumulate<true>(chunk, squares) : accumulate<false>(chunk, squares);
    });
    Block::for_each_strip([&](int i, int strip) {
      grad_q_[i][strip].scale(params_.attention.score.scale);
      block_.store_owned(params_.grad_q, i, strip, grad_q_[i][strip]);
    });
  }

  /// With no branch inside, one sequence's products run under another's exponentials.
  template <bool kHuge>
  FOVEAL_DEVICE void accumulate(const Chunk& chunk, PairSquare<float>* sums) {
    Scores pair_bias[kStrips];
    block_.read_pair_bias(pair_bias, chunk);
    Scores grad_pairs[kStrips];
    FOVEAL_UNROLL
    for (int i = 0; i < kSequences; ++i) {
      const auto& tile = chunk.stage.tiles[block_.seat(i)];
      Scores scores[kStrips];
      block_.compute_logits(scores, q_[i], pair_bias, chunk, i);
      Scores grad_weights[kStrips] = {};
      add_product_with_rows(grad_weights, grad_out_[i], tile, chunk.column, Config::kWidth);

      Operand<Element, Config::kChunkColumns> grad_dots[kStrips];
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        const Scores grad_scores =
            differentiate_softmax<kHuge>(scores[strip], grad_weights[strip], terms_[i][strip]);
        grad_pairs[strip].for_each([&](float& sum, int half, int slot) {
          sum = i == 0 ? grad_scores(half, slot) : sum + grad_scores(half, slot);
        });
        grad_dots[strip] = to_operand<Element>(grad_scores);
      }
      add_product_with_columns(grad_q_[i], grad_dots, tile, chunk.column, 0);
    }
    if constexpr (Config::kBiasGradient) add(sums, grad_pairs);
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

  const Params& params_;
  const Block& block_;
  typename Block::Owned q_[kSequences][kStrips];
  typename Block::Owned grad_out_[kSequences][kStrips];
  RowTerms<kStepColumns> terms_[kSequences][kStrips];
  Accumulator<Config::kWidth> grad_q_[kSequences][kStrips] = {};
};

}  // namespace foveal::evoformer
