// A sum of floats that does not depend on their order, since it is kept in fixed point over a float's whole
// range. Threads can then add to it at any time, by integer atomics.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// Limb n counts units of 2^(32 n - 149), and has 31 more bits for carries. The last counts the terms that
/// were not finite.
struct ExactSum {
  static constexpr int kLimbs = 10;

  i64 limbs[kLimbs] = {};

  /// Calls add(limb, amount) for the limbs that a term changes.
  template <class Add>
  FOVEAL_PORTABLE static void split(float term, Add add) {
    const auto bits = __builtin_bit_cast(u32, term);
    const int exponent = static_cast<int>(bits >> 23 & 0xff);
    if (exponent == 0xff) return add(kLimbs - 1, i64{1});
    const int place = greater(exponent, 1) - 1;
    const i64 units = i64{(bits & 0x7f'ffff) | (exponent > 0 ? 0x80'0000 : 0)} << place % 32;
    const i64 sign = bits >> 31 != 0 ? -1 : 1;
    add(place / 32, sign * (units & 0xffff'ffff));
    add(place / 32 + 1, sign * (units >> 32));
  }

  [[nodiscard]] FOVEAL_PORTABLE float value() const {
    if (limbs[kLimbs - 1] != 0) return __builtin_bit_cast(float, 0x7fff'ffff);
    double sum = 0;
    for (int limb = kLimbs - 2; limb >= 0; --limb) sum = sum * 0x1p32 + static_cast<double>(limbs[limb]);
    return static_cast<float>(sum * 0x1p-149);
  }
};

}  // namespace foveal::rules
