// What the source of a user's function is made of; see cuda/plan/functions/source.h. Each operation is a
// constant, so its switch folds away.
#pragma once

#include "kernels/functions/lookup.cuh"
#include "kernels/tiles/score_math.cuh"
#include "rules/divisor.h"
#include "rules/ranges.h"

namespace foveal {

using rules::Operation;

struct Pair {
  int query;
  int key;
  /// key - query. It is given apart, so that the compiler sees which of a thread's pairs have the same one.
  int distance;
};

/// A score after the score function, and its derivatives by the score before and by each lookup of a float.
template <int kLookups>
struct ModifiedScore {
  struct Lookup {
    i64 element;
    float derivative;
  };

  float value;
  float derivative;
  Lookup lookups[greater(kLookups, 1)];
};

/// What is known about one of those lookups when the kernel is compiled.
struct LookupTraits {
  int tensor;
  bool varies_by_query;
  bool derivative_reads_score;
};

/// The values of a mask function that read only the query, or only the key.
template <int kCount>
struct SideRanges {
  rules::Range of[greater(kCount, 1)];
};

/// Stands in for a function that the call does not have.
struct NoFunction {
  static constexpr bool kGiven = false;
  const Captures& captures;
  int batch;
  int head;
};

/// Rounded down, for a positive divisor that the host knows.
FOVEAL_DEVICE int floor_div(int number, const Divisor& divisor) {
  const int sign = number >> 31;
  return (number ^ sign) / divisor ^ sign;
}

FOVEAL_DEVICE int remainder(int number, const Divisor& divisor) {
  return static_cast<int>(number - static_cast<u32>(floor_div(number, divisor)) * int{divisor});
}

/// Saturates.
FOVEAL_DEVICE i64 truncated(float x) { return ptx::is_nan(x) ? 0 : __float2ll_rz(x); }

/// One step of Newton's method on an estimate whose `error` has that slope. It makes a result exact if a
/// float can hold it, without the calls that the compiler's own division and square root would bring into a
/// main loop.
FOVEAL_DEVICE float refined(float estimate, float error, float inverse_slope) {
  const float better = ptx::fused(error, inverse_slope, estimate);
  return ptx::is_nan(better) ? estimate : better;
}

FOVEAL_DEVICE float quotient(float a, float b) {
  const float inverse = ptx::reciprocal_of_any(b);
  const float estimate = ptx::rounded_product(a, inverse);
  return refined(estimate, ptx::fused(-estimate, b, a), inverse);
}

FOVEAL_DEVICE float square_root(float x) {
  const float estimate = ptx::sqrt(x);
  return estimate == 0 ? estimate
                       : refined(estimate, ptx::fused(-estimate, estimate, x), ptx::reciprocal(estimate) / 2);
}

/// Nothing is fused, so that every kernel gets the same bits.
FOVEAL_DEVICE float on_reals(Operation operation, float a, float b = 0) {
  using enum Operation;
  // clang-format off
  switch (operation) {
    case neg:         return -a;
    case abs:         return ptx::abs(a);
    case floor:       return floorf(a);
    case ceil:        return ceilf(a);
    case round:       return rintf(a);
    case trunc:       return truncf(a);
    case sqrt:        return square_root(a);
    case exp:         return expf(a);
    case exp2:        return exp2f(a);
    case expm1:       return expm1f(a);
    case log:         return logf(a);
    case log2:        return log2f(a);
    case log1p:       return log1pf(a);
    case tanh:        return tanhf(a);
    case sigmoid:     return quotient(1, ptx::rounded_sum(expf(-a), 1));
    case erf:         return erff(a);
    case sin:         return sinf(a);
    case cos:         return cosf(a);
    case atan:        return atanf(a);
    case to_float16:  return ptx::widen(ptx::narrow<f16>(a));
    case to_bfloat16: return ptx::widen(ptx::narrow<bf16>(a));
    case add:         return ptx::rounded_sum(a, b);
    case sub:         return ptx::rounded_sum(a, -b);
    case mul:         return ptx::rounded_product(a, b);
    case div:         return quotient(a, b);
    case remainder:   return rules::with_sign_of_divisor(fmodf(a, b), b);
    case pow:         return powf(a, b);
    case min:         return ptx::min_or_nan(a, b);
    case max:         return ptx::max_or_nan(a, b);
    default:          return a;
  }
  // clang-format on
}

/// To 15 bits, for scores that are not fp32. The formula cancels near 0, where x itself is as close.
FOVEAL_DEVICE float short_tanh(float x) {
  const float sum = ptx::rounded_sum(ptx::exp2(ptx::rounded_product(x, 2 * kLog2E)), 1);
  return ptx::abs(x) < 0x1p-7F ? x : ptx::fused(-2, ptx::reciprocal(sum), 1);
}

/// The same as on_reals for values that follow from the score. That is rounded anyway, so a last bit may go
/// for speed.
template <class Element>
FOVEAL_DEVICE float on_scores(Operation operation, float a, float b = 0) {
  using enum Operation;
  // clang-format off
  switch (operation) {
    case sqrt:    return ptx::sqrt(a);
    case exp:     return ptx::exp2(ptx::rounded_product(a, kLog2E));
    case exp2:    return ptx::exp2(a);
    case tanh:    return kSame<Element, float> ? ScoreMath<float>::tanh(a) : short_tanh(a);
    case sigmoid: return ptx::reciprocal(ptx::rounded_sum(ptx::exp2(ptx::rounded_product(a, -kLog2E)), 1));
    case div:     return ptx::rounded_product(a, ptx::reciprocal(b));
    default:      return on_reals(operation, a, b);
  }
  // clang-format on
}

}  // namespace foveal
