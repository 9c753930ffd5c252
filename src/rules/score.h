// Score: what turns a dot product into a score, and its derivative. A score is made for one head of one
// sequence, and positions count from that sequence's start.
#pragma once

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

enum class Alibi : unsigned char { none, linear, sqrt };

struct ScoreTerms {
  float scale = 1;
  /// 0 for none.
  float softcap = 0;
  Alibi alibi = Alibi::none;
  HeadValues slopes{};
};

/// The score before any bias. Both passes must get the same bits, so Math spells out each rounding: it has
/// product(a, b), fused(a, b, c) = a * b + c, abs, sqrt and tanh on a back end's own Real type.
template <bool kSoftcap, Alibi kAlibi, class Math>
class Score {
 public:
  FOVEAL_PORTABLE Score(const ScoreTerms& terms, const Sequence& sequence, int head)
      : scale_(kSoftcap ? terms.scale / terms.softcap : terms.scale),
        softcap_(terms.softcap),
        negated_slope_(kAlibi == Alibi::none ? 0 : -terms.slopes.at(sequence.batch, head)) {}

  /// `distance` is query + diagonal - key. With a softcap, `slope` gets the derivative by `dot`, over the
  /// scale; without one that is 1. Kernels apply the scale once, to the finished sums.
  template <class Real>
  [[nodiscard]] FOVEAL_PORTABLE Real apply(Real dot, Real distance, Real& slope) const {
    if constexpr (kSoftcap) {
      const Real unit = Math::tanh(Math::product(dot, scale_));
      slope = 1.0F - unit * unit;
      return scaled_with_alibi(unit, softcap_, distance);
    } else {
      return scaled_with_alibi(dot, scale_, distance);
    }
  }

  /// ALiBi's term is the product of these two.
  [[nodiscard]] FOVEAL_PORTABLE float alibi_factor() const { return negated_slope_; }

  template <class Real>
  [[nodiscard]] FOVEAL_PORTABLE static Real alibi_reach(Real distance) {
    return kAlibi == Alibi::sqrt ? Math::sqrt(Math::abs(distance)) : Math::abs(distance);
  }

 private:
  template <class Real>
  [[nodiscard]] FOVEAL_PORTABLE Real scaled_with_alibi(Real value, float factor, Real distance) const {
    if constexpr (kAlibi == Alibi::none) {
      return Math::product(value, factor);
    } else {
      return Math::fused(value, factor, Math::product(alibi_reach(distance), negated_slope_));
    }
  }

  float scale_;
  float softcap_;
  float negated_slope_;
};

}  // namespace foveal::rules
