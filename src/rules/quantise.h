// What an fp8 cache stores. GPUs before compute capability 8.9 have no instruction for it.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// The e4m3 bits of value / scale, rounded to nearest even. Magnitudes above 448, infinity too, become 448.
/// A NaN loses its sign, on which processors disagree.
FOVEAL_PORTABLE unsigned char quantised(float value, float scale) {
  constexpr int kInfinity = 0x7F80'0000;
  constexpr int kLargest = 0x43E0'0000;
  constexpr int kBiasGap = (127 - 7) << 23;
  // Floats just above this are 2^-9 apart, as subnormal e4m3 values are, so adding it does their rounding.
  constexpr float kRounder = 0x1p14F;

  const int bits = __builtin_bit_cast(int, value / scale);
  const int magnitude = lesser(bits & 0x7FFF'FFFF, kLargest);
  const int subnormal = __builtin_bit_cast(int, __builtin_bit_cast(float, magnitude) + kRounder) -
                        __builtin_bit_cast(int, kRounder);
  const int normal = (magnitude - kBiasGap + 0x7'FFFF + ((magnitude >> 20) & 1)) >> 20;
  const int number = (normal < 8 ? subnormal : normal) | ((bits >> 24) & 0x80);
  return static_cast<unsigned char>((bits & 0x7FFF'FFFF) > kInfinity ? 0x7F : number);
}

}  // namespace foveal::rules
