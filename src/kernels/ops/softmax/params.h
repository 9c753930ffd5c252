// The argument of the softmax kernels.
#pragma once

#include "rules/softmax.h"

namespace foveal::softmax {

/// Division as a multiplication and a shift.
struct Divisor {
  u64 value = 1;
  u32 multiplier = 1;
  u32 shift = 0;

  /// The bound on a 32-bit dividend, and on a divisor that it is divided by.
  static constexpr u64 kNarrowLimit = u64{1} << 31;

  FOVEAL_PORTABLE static constexpr Divisor of(u64 value) {
    if (value > kNarrowLimit) return {.value = value};
    u32 shift = 0;
    while ((u64{1} << shift) < value) ++shift;
    return {value, static_cast<u32>((((u64{1} << shift) - value) << 32) / value + 1), shift};
  }

  [[nodiscard]] FOVEAL_PORTABLE constexpr u32 quotient(u32 dividend) const {
    return (static_cast<u32>(u64{dividend} * multiplier >> 32) + dividend) >> shift;
  }
  [[nodiscard]] FOVEAL_PORTABLE constexpr u64 quotient(u64 dividend) const { return dividend / value; }
};

struct Axis {
  Divisor size{};
  rules::SoftmaxOffsets step{};
};

struct Params {
  static constexpr int kMaxAxes = 8;

  const void* input = nullptr;
  const void* partner = nullptr;
  void* result = nullptr;
  u64 rows = 0;
  int keys = 0;
  float scale = 1;
  i64 diagonal = 0;
  rules::SoftmaxOffsets key_step{};
  /// The axes that number the rows, in the order in which blocks take them.
  int axis_count = 0;
  Axis axes[kMaxAxes]{};
};

}  // namespace foveal::softmax
