// Kernel arguments that every GPU back end shares. The host fills them in, so this is plain C++.
#pragma once

#include "rules/mask.h"
#include "rules/portable.h"
#include "rules/score.h"
#include "rules/sequences.h"

namespace foveal {

/// A tensor in global memory. Null `data` is an optional tensor that was not given.
struct Rows {
  void* data = nullptr;
  rules::Strides strides{};
  int width = 0;

  template <class Element>
  [[nodiscard]] FOVEAL_PORTABLE Element* row(const rules::Sequence& sequence, int head, int tensor_row) const {
    return static_cast<Element*>(data) + strides.offset(sequence, head, tensor_row);
  }
};

/// The part of the problem that says what to compute, apart from the tensors.
struct Attention {
  rules::Sequences sequences{};
  rules::Band band{};
  rules::ScoreTerms score{};
  int query_heads = 0;
  /// Query heads for each key head.
  int group_size = 1;
};

/// A natural-log score above which exp2(score * log2(e) - shift) is no longer safe as one fused multiply-add:
/// the rounding error of the shift grows with it. Such rows subtract first.
inline constexpr float kHugeScore = 512;

}  // namespace foveal
