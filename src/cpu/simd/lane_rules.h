// Applies the scalar rules to a vector: one key, and the queries from `query` on. Both passes go through
// these, so the backward sees the very scores that the forward did.
#pragma once

#include "cpu/simd/vector.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// Scores from dot products; -inf where the key is hidden.
template <class Rules>
[[gnu::always_inline]] inline Vector scores_of(const Rules& rules, const float* dots, int query, int key,
                                               bool partial) {
  const Vector scores = by_lane([&](int lane) { return rules.score.apply(dots[lane], query + lane, key); });
  if (!partial) return scores;
  const Vector visible = by_lane([&](int lane) { return rules.mask.visible(query + lane, key) ? 1.F : 0.F; });
  return visible != 0 ? scores : broadcast(-kInfinity);
}

template <class Rules>
[[gnu::always_inline]] inline Vector slopes_of(const Rules& rules, const float* dots) {
  return by_lane([&](int lane) { return rules.score.slope(dots[lane]); });
}

/// What dropout multiplies probabilities by.
template <class Rules>
[[gnu::always_inline]] inline Vector dropout_factors(const Rules& rules, int query, int key) {
  return by_lane(
      [&](int lane) { return rules.dropout.keeps(query + lane, key) ? rules.dropout.gain() : 0.F; });
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
