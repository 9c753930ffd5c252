// Where a bias's gradient is added up.
#pragma once

#include "rules/broadcast.h"

namespace foveal {

/// The sums of one bias's gradient, [outer, inner, heads, queries or 1, keys]. Along an axis that the
/// bias is broadcast over there may be several partial sums, which coordinates share by their remainder.
/// Their rows may have room for more keys than the bias.
struct BiasSums {
  /// Floats, or doubles where float32 inputs make a long sum.
  void* data = nullptr;
  rules::BroadcastShape shape{};
  /// How many adjacent query heads count as one.
  int heads_together = 1;

  template <class Sum>
  [[nodiscard]] FOVEAL_PORTABLE Sum* head(const rules::Sequence& sequence, int head_index) const {
    const int entry = sequence.outer % shape.outer * shape.inner + sequence.inner % shape.inner;
    const i64 plane = i64{entry} * shape.heads + head_index / heads_together % shape.heads;
    return static_cast<Sum*>(data) + plane * shape.queries * shape.keys;
  }
};

}  // namespace foveal
