// Interval arithmetic on a function's integers. It tells which of them fit in 32 bits, and whether a mask is
// the same throughout a block.
#pragma once

#include "rules/operations.h"

namespace foveal::rules {

/// Both ends count. The default holds every integer.
struct Range {
  static constexpr i64 kHighest = 0x7fff'ffff'ffff'ffff;

  i64 low = -kHighest - 1;
  i64 high = kHighest;

  FOVEAL_PORTABLE static constexpr Range of_int32() { return {-(i64{1} << 31), (i64{1} << 31) - 1}; }

  FOVEAL_PORTABLE static constexpr Range only(i64 value) { return {value, value}; }

  [[nodiscard]] FOVEAL_PORTABLE constexpr bool is_single() const { return low == high; }
  [[nodiscard]] FOVEAL_PORTABLE constexpr bool within(i64 least, i64 most) const {
    return least <= low && high <= most;
  }

  /// Whether that many bits and a sign hold it.
  [[nodiscard]] FOVEAL_PORTABLE constexpr bool fits(int bits) const {
    return within(-(i64{1} << bits), (i64{1} << bits) - 1);
  }
};

FOVEAL_PORTABLE constexpr Range hull(Range a, Range b) {
  return {lesser(a.low, b.low), greater(a.high, b.high)};
}

template <class... Ranges>
FOVEAL_PORTABLE constexpr bool are_single(Ranges... ranges) {
  return (ranges.is_single() && ...);
}

namespace detail {

/// For an operation that only rises or falls in each operand, and does not overflow.
FOVEAL_PORTABLE constexpr Range at_corners(Operation operation, Range a, Range b) {
  const auto along_a = [&](i64 of_b) {
    const i64 first = Integers<i64>::apply(operation, a.low, of_b);
    const i64 last = Integers<i64>::apply(operation, a.high, of_b);
    return Range{lesser(first, last), greater(first, last)};
  };
  return hull(along_a(b.low), along_a(b.high));
}

FOVEAL_PORTABLE constexpr Range of_bits(Operation operation, Range a, Range b) {
  using enum Operation;
  if (a.within(0, 1) && b.within(0, 1))
    return operation == bit_xor ? Range{0, 1} : at_corners(operation, a, b);
  if (operation == bit_and && (a.low >= 0 || b.low >= 0))
    return {0, lesser(a.low >= 0 ? a.high : Range::kHighest, b.low >= 0 ? b.high : Range::kHighest)};
  if (a.low >= 0 && b.low >= 0 && hull(a, b).fits(30)) return {0, a.high + b.high};
  return hull(a, b).fits(31) ? Range::of_int32() : Range{};
}

FOVEAL_PORTABLE constexpr Range of_magnitude(Range a) {
  return a.fits(61) ? Range{greater(greater(a.low, -a.high), i64{0}), greater(a.high, -a.low)} : Range{};
}

FOVEAL_PORTABLE constexpr Range of_remainder(Range a, Range b) {
  if (b.low <= 0) return {};
  if (!b.is_single() || !at_corners(Operation::floor_div, a, b).is_single()) return {0, b.high - 1};
  return at_corners(Operation::remainder, a, b);
}

}  // namespace detail

/// Holds the operation's result for any operands in these ranges.
FOVEAL_PORTABLE constexpr Range range_of(Operation operation, Range a, Range b = {0, 0}, Range c = {}) {
  using enum Operation;
  if (operation == where) return a.low != 0 ? b : a.high == 0 ? c : hull(b, c);
  const auto corners_if = [&](bool safe) { return safe ? detail::at_corners(operation, a, b) : Range{}; };
  if (a.is_single() && b.is_single()) return Range::only(Integers<i64>::apply(operation, a.low, b.low));
  const bool apart = a.high < b.low || b.high < a.low;
  // clang-format off
  switch (operation) {
    case neg: case add: case sub:            return corners_if(hull(a, b).fits(61));
    case abs:                                return detail::of_magnitude(a);
    case mul:                                return corners_if(hull(a, b).fits(31));
    case floor_div:                          return corners_if(b.low > 0);
    case remainder:                          return detail::of_remainder(a, b);
    case shift_left:                         return corners_if(a.fits(31) && b.within(0, 31));
    case shift_right:                        return corners_if(b.low >= 0);
    case bit_and: case bit_or: case bit_xor: return detail::of_bits(operation, a, b);
    case to_int32:                           return a.fits(31) ? a : Range::of_int32();
    case eq:                                 return {0, apart ? 0 : 1};
    case ne:                                 return {apart ? 1 : 0, 1};
    case min: case max: case lt: case le:
    case bit_not: case to_int64:             return corners_if(true);
    default:                                 return {};
  }
  // clang-format on
}

}  // namespace foveal::rules
