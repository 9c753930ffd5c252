// The dQ kernel, which also sums the pair bias's gradient. A block owns queries and streams keys and values.
// Each warp adds up dS over its sequences in registers, which divides the traffic of the atomic sums by their
// number.
//
// This kernel runs first. It holds dO anyway, so it also computes delta = rowsum(dO * O).
#pragma once

#include "kernels/backward/query_stats.cuh"
#include "kernels/families/evoformer/config.cuh"
#include "kernels/families/evoformer/skeleton.cuh"
#include "kernels/tiles/global_sums.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal::evoformer {

template <AttentionConfig Config>
class BackwardDq {
 public:
  using Params = evoformer::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    Block block(params);
    do {
      BackwardDq(params, block).compute();
    } while (Config::kOrderedReduction && block.advance());
  }

 private:
  using Block = QuerySkeleton<Config>;
  using Chunk = typename Block::Chunk;
  using Scores = typename Block::Scores;
  using Element = typename Config::Element;
  using Out = typename Config::Out;
  using OutPair = Vector<u32, sizeof(Out) / 2>;

  static constexpr int kSequences = Config::kWarpSequences;
  static constexpr int kStrips = Config::kStrips;
  static_assert(!Config::kOrderedReduction || kSequences == Config::kBlockSequences,
                "sums repeat only if one thread alone adds to each");

  FOVEAL_DEVICE BackwardDq(const Params& params, const Block& block) : params_(params), block_(block) {}

  FOVEAL_DEVICE void compute() {
    const PackedPairs& sums = params_.pair_sums;
    const i64 plane = sums.planes.index(
        {.outer = block_.sequence(0).outer, .inner = block_.reduction_group()}, block_.head());
    PairSquare<float>* own_sums = sums.strip<float>(plane, block_.first_strip());
    block_.stream_keys(
        params_, [&] { read_queries(); },
        [&](const Chunk& chunk) {
          PairSquare<float>* squares = own_sums + chunk.step * sums.squares_in_step() + chunk.column / 16;
          any_huge_ ? accumulate<true>(chunk, squares) : accumulate<false>(chunk, squares);
        });
    Block::for_each_strip([&](int i, int strip) {
      grad_q_[i][strip].scale(params_.attention.score.scale);
      block_.store_owned(params_.grad_q, i, strip, grad_q_[i][strip]);
    });
  }

  /// All loads are issued before the first is used.
  FOVEAL_DEVICE void read_queries() {
    const TermSources& sources = params_.term_sources;
    OutPair out[kSequences][kStrips][Config::kWidth / 4] = {};
    unsigned short residuals[kSequences][kStrips][Config::kWidth / 4] = {};
    // A quad has up to four rows, and each lane finds the stats of one.
    static_assert(kStrips == 1 && kSequences <= 2);
    const auto stats = QueryStats::read_in_quad<2>(sources, block_.sequence(lane_in_quad() / 2 % kSequences),
                                                   block_.head(), block_.row(0));
    Block::for_each_strip([&](int i, int strip) {
      grad_out_[i][strip] = block_.read_owned(sources.grad_out, i, strip);
      block_.template for_each_pair<Out>(sources.out, i, strip, [&](int number, const Out* pair) {
        out[i][strip][number] = *reinterpret_cast<const OutPair*>(pair);
      });
      block_.template for_each_pair<unsigned char>(
          sources.residual, i, strip, [&](int number, const void* pair) {
            residuals[i][strip][number] = *static_cast<const unsigned short*>(pair);
          });
      q_[i][strip] = block_.read_owned(params_.q, i, strip);
    });
    Block::for_each_strip([&](int i, int strip) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        float delta = 0;
        FOVEAL_UNROLL
        for (int slot = 0; slot < Config::kWidth / 4; ++slot) {
          const int pair = slot / 2 * 2 + half;
          const float rounded = ptx::element_of<Out>(out[i][strip][pair], slot % 2);
          delta +=
              grad_out_[i][strip](half, slot) * restored<Out>(rounded, residuals[i][strip][pair], slot % 2);
        }
        terms_[i][strip].set(half, stats.of_lane_in_quad(2 * i + half).terms(quad_sum(delta)));
      }
      any_huge_ |= terms_[i][strip].any_huge();
      terms_[i][strip].share(params_.attention, params_.workspace, block_.sequence(i), block_.head(),
                             block_.row(strip));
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
      const auto& tile = chunk.stage.tiles[block_.stage_slot(i)];
      Scores scores[kStrips];
      block_.compute_logits(scores, q_[i], pair_bias, chunk, i);  // S = scale * Q K^T + biases
      Scores grad_p[kStrips] = {};
      add_product_with_rows(grad_p, grad_out_[i], tile, chunk.column, Config::kWidth);  // dP = dO V^T

      Operand<Element, Config::kChunkColumns> grad_s[kStrips];
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        // P = exp(S - LSE), dS = P * (dP - delta)
        const Scores grad_scores =
            differentiate_softmax<kHuge>(scores[strip], grad_p[strip], terms_[i][strip]);
        grad_pairs[strip].for_each([&](float& sum, int half, int slot) {
          sum = i == 0 ? grad_scores(half, slot) : sum + grad_scores(half, slot);
        });
        grad_s[strip] = to_operand<Element>(grad_scores);
      }
      add_product_with_columns(grad_q_[i], grad_s, tile, chunk.column, 0);  // dQ += dS K
    }
    if constexpr (Config::kBiasGradient) add(sums, grad_pairs);  // dBias += dS
  }

  FOVEAL_DEVICE static void add(PairSquare<float>* squares, const Scores (&gradient)[kStrips]) {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      FOVEAL_UNROLL
      for (int piece = 0; piece < Config::kChunkColumns / 8; ++piece) {
        PairSquare<float>& square = squares[strip * PackedPairs::kSquaresInStrip + piece / 2];
        add_to_sums(square.pieces[piece % 2], gradient[strip].values + 4 * piece);
      }
    }
  }

  const Params& params_;
  const Block& block_;
  typename Block::Owned q_[kSequences][kStrips];
  typename Block::Owned grad_out_[kSequences][kStrips];
  RowTerms<kStepColumns> terms_[kSequences][kStrips];
  bool any_huge_ = false;
  Accumulator<Config::kWidth> grad_q_[kSequences][kStrips] = {};
};

}  // namespace foveal::evoformer
