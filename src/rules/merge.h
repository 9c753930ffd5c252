// How much each part of a row counts when results over disjoint keys are joined.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// Math has exp, log and lowest(), which is -inf. A lone part keeps its bits, provided that exp(0) is 1.
template <int kCapacity, class Math>
class PartWeights {
 public:
  /// `lse_of(part)` is asked once for each of `count` parts, at most kCapacity.
  template <class LseOf>
  FOVEAL_PORTABLE PartWeights(int count, LseOf lse_of) {
    float largest = Math::lowest();
    for (int part = 0; part < count; ++part) {
      lses_[part] = lse_of(part);
      largest = greater(largest, lses_[part]);
    }
    float sum = 0;
    for (int part = 0; part < count; ++part) {
      weights_[part] = is_empty(part) ? 0 : Math::exp(lses_[part] - largest);
      sum += weights_[part];
    }
    all_empty_ = sum == 0;
    lse_ = sum == 1 ? largest : largest + Math::log(sum);
    const float share = 1 / sum;
    for (int part = 0; part < count; ++part) weights_[part] *= share;
  }

  /// What a sum of weighted parts starts from. Unlike +0, it leaves the sign of a zero alone.
  [[nodiscard]] FOVEAL_PORTABLE float zero() const { return all_empty_ ? 0.0F : -0.0F; }

  /// Such a part must be left out of the sum: its values may be NaN.
  [[nodiscard]] FOVEAL_PORTABLE bool is_empty(int part) const { return lses_[part] == Math::lowest(); }
  [[nodiscard]] FOVEAL_PORTABLE float operator[](int part) const { return weights_[part]; }
  [[nodiscard]] FOVEAL_PORTABLE float lse() const { return lse_; }

 private:
  float lses_[kCapacity];
  float weights_[kCapacity];
  float lse_;
  bool all_empty_;
};

}  // namespace foveal::rules
