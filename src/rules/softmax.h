// What the stand-alone softmax hides, and where its rows lie.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// Megatron's kernels hide by a finite logit, and only where the mask's byte is 1. Its two masked kernels
/// differ in which rows they blank.
enum class Hiding : unsigned char { exact, megatron, megatron_generic };

inline constexpr float kMegatronFill = -10000;

FOVEAL_PORTABLE constexpr bool hides(Hiding hiding, u32 byte) {
  return hiding == Hiding::exact ? byte != 0 : byte == 1;
}

/// Whether a row with this largest logit gives zeros although something in it has weight.
FOVEAL_PORTABLE constexpr bool blanks_row(Hiding hiding, float largest) {
  if (hiding == Hiding::megatron) return largest == kMegatronFill;
  return hiding == Hiding::megatron_generic && largest < -9999.9F;
}

/// A position in each of a pass's three tensors, in elements, or a step between positions.
struct SoftmaxOffsets {
  /// x, or in the backward the forward's result.
  i64 input = 0;
  /// The mask, or in the backward the result's gradient.
  i64 partner = 0;
  i64 result = 0;
  /// Counts only in a causal call.
  i64 query = 0;

  FOVEAL_PORTABLE constexpr void advance(const SoftmaxOffsets& step, i64 steps) {
    input += step.input * steps;
    partner += step.partner * steps;
    result += step.result * steps;
    query += step.query * steps;
  }
};

/// How many leading keys a causal query sees, where `diagonal` is Sk - Sq.
FOVEAL_PORTABLE constexpr int causal_keys(i64 query, i64 diagonal) {
  return static_cast<int>(greater<i64>(query + diagonal + 1, 0));
}

}  // namespace foveal::rules
