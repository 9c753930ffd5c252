// The score of (sequence, head, query, key), and its derivative. Every kernel and the CPU get theirs here.
// Positions count from the sequence's start.
#pragma once

#include "rules/features.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// An optional fp32 number for each head, and perhaps for each sequence.
struct HeadValues {
  const float* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;

  [[nodiscard]] FOVEAL_PORTABLE bool given() const { return data != nullptr; }

  [[nodiscard]] FOVEAL_PORTABLE float at(int batch, int head) const {
    return data[batch * batch_stride + head * head_stride];
  }
};

/// A row's gradient of a bias that is the same for all its keys, where delta = dO . O - dLSE. It equals both
/// `row_sum`, the sum of dS, and dLSE + P_sink * delta. An error in delta enters the first times P_sink - 1
/// and the second times P_sink, so this mix of the two has none of it.
FOVEAL_PORTABLE constexpr float key_constant_gradient(float sink_weight, float delta, float grad_lse,
                                                      float row_sum) {
  return sink_weight * row_sum + (1 - sink_weight) * (grad_lse + sink_weight * delta);
}

/// The numbers behind kScoreTerms.
struct ScoreTerms {
  float scale = 1;
  float softcap = 0;
  HeadValues slopes{};
};

/// Where a score lies. A back end pays only for the members that the call's terms read.
template <class Index, class Real>
struct Position {
  Index query;
  Index key;
  /// query + diagonal - key
  Real distance;
};

/// The score before any bias:
///
///   S = softcap * tanh(scale * q.k / softcap) - slope * f(|distance|)
///
/// Both passes must get the same bits, so Math spells out each rounding. It has product(a, b), fused(a, b, c)
/// = a * b + c, abs, sqrt and tanh on a back end's own Real type. On a GPU, `features` is known when the
/// kernel is compiled, and the branches fold away.
template <class Math>
class Score {
 public:
  FOVEAL_PORTABLE Score(Features features, const ScoreTerms& terms, const Sequence& sequence, int head)
      : features_(features),
        terms_(terms),
        scale_(has(Features::softcap) ? terms.scale / terms.softcap : terms.scale),
        negated_slope_(has(Features::alibi) ? -terms.slopes.at(sequence.batch, head) : 0) {}

  /// Whether `apply` changes the derivative, which the backward must then keep.
  FOVEAL_PORTABLE static constexpr bool has_derivative(Features features) {
    return !has_only(features & kScoreTerms, kAdditiveTerms);
  }

  /// Multiplies `derivative`, which starts as 1, by dS / d(scale * q.k). Kernels apply the scale once, to the
  /// finished sums.
  template <class Index, class Real>
  [[nodiscard]] FOVEAL_PORTABLE Real apply(Real dot, const Position<Index, Real>& at,
                                           Real& derivative) const {
    // The score is value * factor. That product waits, so that it can be fused with an addition.
    Real value = dot;
    float factor = scale_;
    if (has(Features::softcap)) {
      value = Math::tanh(Math::product(dot, scale_));
      factor = terms_.softcap;
      derivative = derivative * (1.0F - value * value);
    }
    // Additive terms come last.
    if (!has(Features::alibi)) return Math::product(value, factor);
    return Math::fused(value, factor, Math::product(alibi_distance(at.distance), negated_slope_));
  }

  /// scale * q.k + addend, rounded once. For a call with no score terms.
  template <class Real>
  [[nodiscard]] FOVEAL_PORTABLE Real scale_and_add(Real dot, Real addend) const {
    return Math::fused(dot, scale_, addend);
  }

  /// ALiBi's term is the product of these two.
  [[nodiscard]] FOVEAL_PORTABLE float alibi_factor() const { return negated_slope_; }

  template <class Real>
  [[nodiscard]] FOVEAL_PORTABLE Real alibi_distance(Real distance) const {
    return has(Features::sqrt_distance) ? Math::sqrt(Math::abs(distance)) : Math::abs(distance);
  }

 private:
  [[nodiscard]] FOVEAL_PORTABLE bool has(Features feature) const { return has_any(features_, feature); }

  Features features_;
  ScoreTerms terms_;
  float scale_;
  float negated_slope_;
};

}  // namespace foveal::rules
