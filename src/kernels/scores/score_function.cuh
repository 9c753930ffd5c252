// The score function on a tile of scores, in both passes.
#pragma once

#include "kernels/functions/captured_sums.cuh"
#include "kernels/scores/tile_function.cuh"

namespace foveal {

template <class Config, bool kTransposed, int kColumns, bool kGiven = Config::ScoreFunction::kGiven>
class ScoreFunction {
 public:
  using Tile = Accumulator<kColumns>;

  FOVEAL_DEVICE ScoreFunction(const Attention& attention, const rules::Sequence& sequence, int head, int row)
      : function_(attention, sequence, head, row) {}

  /// S = f(S, b, h, i, j)
  FOVEAL_DEVICE void apply(Tile& scores, int first_column) {
    Tile kept{};
    for_each_pair<Function>(scores, kept, [&](float& score, float& for_backward, int half, int slot) {
      const auto modified = function_(first_column, half, slot, score);
      for_backward = kKeepsScores ? score : modified.derivative;
      score = modified.value;
    });
    kept_ = narrowed(kept);
  }

  /// dS *= df/dS, and each learned tensor's gradient += dS * df/d(its element). All lanes take part.
  FOVEAL_DEVICE void differentiate(Tile& gradients, int first_column, const CapturedSums& sums) const {
    if constexpr (Function::kAdditive && Config::kLearnedTensors == 0) return;
    Tile kept;
    kept.for_each([&](float& value, int half, int slot) { value = kept_(half, slot); });
    CapturedGradients<Config> captured(sums);
    for_each_pair<Function>(gradients, kept, [&](float& gradient, float from_forward, int half, int slot) {
      // What does not read the score is worked out again.
      auto modified = function_(first_column, half, slot, kKeepsScores ? from_forward : 0);
      if (!kKeepsScores && Function::kDerivativeReadsScore) modified.derivative = from_forward;
      gradient = captured.pull_back(gradient, modified, half, slot);
    });
    captured.finish();
  }

 private:
  using Function = typename Config::ScoreFunction;
  static constexpr bool kKeepsScores = CapturedGradients<Config>::need_scores();

  /// Where dS is rounded to bf16 anyway, its factor is too. fp16 lacks the range.
  FOVEAL_DEVICE static auto narrowed(const Tile& kept) {
    if constexpr (kSame<typename Config::Element, bf16> && !kKeepsScores) {
      return to_operand<bf16>(kept);
    } else {
      return kept;
    }
  }

  TileFunction<Function, Config::kPacksHeads, kTransposed> function_;
  decltype(narrowed({})) kept_;
};

template <class Config, bool kTransposed, int kColumns>
class ScoreFunction<Config, kTransposed, kColumns, false> {
 public:
  FOVEAL_DEVICE ScoreFunction(const Attention& /*attention*/, const rules::Sequence& /*sequence*/,
                              int /*head*/, int /*row*/) {}
  FOVEAL_DEVICE void apply(Accumulator<kColumns>& /*scores*/, int /*first_column*/) {}
  FOVEAL_DEVICE void differentiate(Accumulator<kColumns>& /*gradients*/, int /*first_column*/,
                                   const CapturedSums& /*sums*/) const {}
};

}  // namespace foveal
