// From a dot product to a logit. Every kernel must get the same bits, since the backward recomputes them.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/scores/config.cuh"
#include "kernels/tiles/score_math.cuh"

namespace foveal {

/// A score is a logit times this. Leaving a plain scale to the softmax saves a multiplication for each score.
template <class Config>
FOVEAL_DEVICE LogitUnit logit_unit(const Attention& attention) {
  return Config::kFoldsScale ? attention.logit_unit : LogitUnit{};
}

/// Whether a tile kernel leaves the size of an fp8 cache's k_scale to the softmax too.
template <class Config>
inline constexpr bool kFoldsKeyScale =
    Config::kQuantised && Config::kFoldsScale && Config::kTerms == Features::none;

/// It makes scores of 0 in all but name, and still has a reciprocal. NaN stays NaN.
inline constexpr float kLeastUnit = 1e-30F;

/// logit_unit for one head of a tile kernel's forward.
template <class Config>
FOVEAL_DEVICE LogitUnit logit_unit(const Attention& attention, const rules::Sequence& sequence, int head) {
  if constexpr (!kFoldsKeyScale<Config>) return logit_unit<Config>(attention);
  const float key_scale = ptx::abs(cache_scale(attention.k_scale, attention, sequence, head));
  const float unit = greater(attention.logit_unit.value * key_scale, kLeastUnit);
  return {unit, unit * kLog2E, 1 / unit};
}

/// rules::Score, in units of logits.
template <ScoreConfig Config>
class Logit {
  using Score = rules::Score<ScoreMath<typename Config::Element>>;

 public:
  static constexpr bool kHasDerivative = Score::has_derivative(Config::kTerms);

  FOVEAL_DEVICE Logit(const Attention& attention, const rules::Sequence& sequence, int head)
      : score_(Config::kTerms, attention.score, sequence, head),
        scale_(attention.score.scale),
        unscaled_alibi_factor_(score_.alibi_factor() * attention.logit_unit.reciprocal) {}

  [[nodiscard]] FOVEAL_DEVICE float apply(float dot, const rules::Position<int, float>& at,
                                          float& derivative) const {
    if constexpr (!Config::kFoldsScale && !kScalesWithBias) {
      return score_.apply(dot, at, derivative);
    } else if constexpr (has_any(Config::kTerms, Features::alibi)) {
      // S / scale = q.k - (slope / scale) * f(|distance|)
      return ptx::fused(score_.alibi_distance(at.distance), unscaled_alibi_factor_, dot);
    } else {
      return dot;
    }
  }

  /// S += bias, for the first bias or the second.
  template <int kIndex>
  [[nodiscard]] FOVEAL_DEVICE float add_bias(float logit, float bias) const {
    return kScalesWithBias && kIndex == 0 ? ptx::fused(logit, scale_, bias) : ptx::rounded_sum(logit, bias);
  }

 private:
  /// One instruction then does both.
  static constexpr bool kScalesWithBias = Config::kTerms == Features::none && Config::FirstBias::kGiven;

  Score score_;
  float scale_;
  float unscaled_alibi_factor_;
};

}  // namespace foveal
