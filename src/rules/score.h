// Score: what turns a dot product into a score, and its derivative. A score is made for one head of one
// sequence, and positions count from that sequence's start.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

struct ScoreTerms {
  float scale = 1;
};

class ScaledScore {
 public:
  /// True if the score is the dot product times a positive number. The softmax may then work on dot products
  /// and fold the scale into a multiplication that it needs anyway.
  static constexpr bool kProportional = false;

  FOVEAL_PORTABLE ScaledScore(const ScoreTerms& terms, const Sequence& /*sequence*/, int /*head*/)
      : scale_(terms.scale) {}

  [[nodiscard]] FOVEAL_PORTABLE float apply(float dot, int /*query*/, int /*key*/) const {
    return dot * scale_;
  }

  /// The derivative of `apply` by `dot`, over the scale. Kernels apply the scale once, to the finished sums.
  [[nodiscard]] FOVEAL_PORTABLE static float slope(float /*dot*/) { return 1; }

 private:
  float scale_;
};

struct PositivelyScaledScore : ScaledScore {
  static constexpr bool kProportional = true;

  using ScaledScore::ScaledScore;
};

}  // namespace foveal::rules
