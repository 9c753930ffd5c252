// What a user's function is made of, and what each operation does to integers. A bool is 0 or 1.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

// clang-format off
enum class Operation : unsigned char {
  // With no operands
  score, batch, head, query, key, integer, real, literal,
  // With an operand for each axis of a tensor
  lookup,
  // With one
  neg, abs, bit_not, floor, ceil, round, trunc, sqrt, exp, exp2, expm1, log, log2, log1p, tanh, sigmoid, erf,
  sin, cos, atan, detach, to_bool, to_int32, to_int64, to_float16, to_bfloat16, to_float32,
  // With two
  add, sub, mul, div, floor_div, remainder, pow, min, max, bit_and, bit_or, bit_xor, shift_left, shift_right,
  eq, ne, lt, le,
  // With three
  where,
};
// clang-format on

FOVEAL_PORTABLE constexpr bool is_comparison(Operation operation) {
  return operation >= Operation::eq && operation <= Operation::le;
}

template <class Number>
FOVEAL_PORTABLE constexpr bool compare(Operation operation, Number a, Number b) {
  if (operation == Operation::eq) return a == b;
  if (operation == Operation::ne) return a != b;
  return operation == Operation::lt ? a < b : a <= b;
}

/// Turns C's fmod into Python's %.
FOVEAL_PORTABLE constexpr float with_sign_of_divisor(float rest, float divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

/// Integer is int or i64. Results wrap round, and are otherwise PyTorch's. Dividing by 0 gives 0.
template <class Integer>
class Integers {
 public:
  FOVEAL_PORTABLE static constexpr Integer apply(Operation operation, Integer a, Integer b = 0) {
    using enum Operation;
    if (is_comparison(operation)) return compare(operation, a, b) ? 1 : 0;
    // clang-format off
    switch (operation) {
      case neg:         return minus(0, a);
      case abs:         return a < 0 ? minus(0, a) : a;
      case bit_not:     return ~a;
      case to_int32:    return static_cast<int>(a);
      case add:         return static_cast<Integer>(bits(a) + bits(b));
      case sub:         return minus(a, b);
      case mul:         return times(a, b);
      case floor_div:   return quotient(a, b);
      case remainder:   return b == 0 ? 0 : minus(a, times(quotient(a, b), b));
      case pow:         return power(a, b);
      case min:         return lesser(a, b);
      case max:         return greater(a, b);
      case bit_and:     return a & b;
      case bit_or:      return a | b;
      case bit_xor:     return a ^ b;
      case shift_left:  return bits(b) < kBits ? static_cast<Integer>(bits(a) << b) : 0;
      case shift_right: return a >> lesser(bits(b), kBits - 1);
      default:          return a;
    }
    // clang-format on
  }

 private:
  FOVEAL_PORTABLE static constexpr u32 bits(int x) { return static_cast<u32>(x); }
  FOVEAL_PORTABLE static constexpr u64 bits(i64 x) { return static_cast<u64>(x); }

  static constexpr decltype(bits(Integer{})) kBits = 8 * sizeof(Integer);

  FOVEAL_PORTABLE static constexpr Integer minus(Integer a, Integer b) {
    return static_cast<Integer>(bits(a) - bits(b));
  }

  FOVEAL_PORTABLE static constexpr Integer times(Integer a, Integer b) {
    return static_cast<Integer>(bits(a) * bits(b));
  }

  /// Rounded down.
  FOVEAL_PORTABLE static constexpr Integer quotient(Integer a, Integer b) {
    // The lowest number divided by -1 would trap.
    if (b == 0 || b == -1) return times(a, b);
    const Integer truncated = a / b;
    return (a < 0) != (b < 0) && truncated * b != a ? truncated - 1 : truncated;
  }

  FOVEAL_PORTABLE static constexpr Integer power(Integer base, Integer exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    Integer result = 1;
    for (auto left = bits(exponent); left != 0; left /= 2, base = times(base, base)) {
      if (left % 2 != 0) result = times(result, base);
    }
    return result;
  }
};

}  // namespace foveal::rules
