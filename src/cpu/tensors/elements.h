// The element types of tensors. Conversions round to nearest even. They compute every case and choose by
// selections and bit masks, in the forms with which GCC vectorises a loop over them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "foveal/tensor.h"

namespace foveal::cpu {

struct Float32 {
  using Stored = float;

  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

/// Holds only sums. No tensor has it.
struct Float64 {
  using Stored = double;

  static double widen(double value) { return value; }
  static double narrow(double value) { return value; }
};

/// Is read as 0 for false.
struct Boolean {
  using Stored = std::uint8_t;

  static float widen(Stored value) { return value; }
};

struct BFloat16 {
  using Stored = std::uint16_t;

  static float widen(Stored bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    const bool is_nan = (bits & 0x7FFF'FFFF) > 0x7F80'0000;
    return static_cast<Stored>((is_nan ? 0x7FC0'0000 : rounded) >> 16);
  }
};

struct Float16 {
  using Stored = std::uint16_t;

  static float widen(Stored bits) {
    const std::int32_t magnitude = bits & 0x7FFF;
    const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const std::int32_t normal = (magnitude << 13) + kBiasGap;
    // Infinity and NaN move on to the top exponent.
    const std::int32_t large = magnitude >= kInfinity ? normal + kBiasGap : normal;
    return std::bit_cast<float>((magnitude < 0x400 ? subnormal : large) | ((bits & 0x8000) << 16));
  }

  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::int32_t>(value);
    const std::int32_t magnitude = bits & 0x7FFF'FFFF;
    // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const std::int32_t subnormal = std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
                                   std::bit_cast<std::int32_t>(0.5F);
    const std::int32_t normal = (magnitude - kBiasGap + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    const std::int32_t is_nan = (0x7F80'0000 - magnitude) >> 31;
    const std::int32_t large = std::min(normal, kInfinity) | (is_nan & kNan);
    const std::int32_t is_small = (normal - 0x400) >> 31;
    return static_cast<Stored>((subnormal & is_small) | (large & ~is_small) | ((bits >> 16) & 0x8000));
  }

 private:
  /// The difference of the two formats' exponent biases, placed in a float's exponent field.
  static constexpr std::int32_t kBiasGap = (127 - 15) << 23;
  static constexpr std::int32_t kInfinity = 0x7C00;
  static constexpr std::int32_t kNan = 0x7E00;
};

/// Is only ever read. It has no infinity, and one NaN of each sign.
struct Float8E4M3 {
  using Stored = std::uint8_t;

  static float widen(Stored bits) {
    constexpr std::int32_t kBiasGap = (127 - 7) << 23;
    const std::int32_t magnitude = bits & 0x7F;
    const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-9F);
    const std::int32_t large = magnitude == 0x7F ? 0x7FC0'0000 : (magnitude << 20) + kBiasGap;
    return std::bit_cast<float>((magnitude < 8 ? subnormal : large) | ((bits & 0x80) << 24));
  }
};

/// Is only ever read. It is the high byte of a float16.
struct Float8E5M2 {
  using Stored = std::uint8_t;

  static float widen(Stored bits) { return Float16::widen(static_cast<Float16::Stored>(bits << 8)); }
};

/// Calls `function` with the floating-point element type that `dtype` names.
template <class Function>
[[gnu::always_inline]] inline void with_element(DType dtype, Function function) {
  if (dtype == DType::float16) return function(Float16{});
  if (dtype == DType::bfloat16) return function(BFloat16{});
  function(Float32{});
}

}  // namespace foveal::cpu
