// Addresses a tensor that is broadcast to the scores: a bias or a dense mask.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

struct BroadcastShape {
  int outer = 1;
  int inner = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;

  [[nodiscard]] FOVEAL_PORTABLE i64 size() const { return i64{outer} * inner * heads * queries * keys; }
};

/// In elements; 0 along a broadcast axis. Queries and keys count from their sequence's start.
struct BroadcastStrides {
  i64 outer = 0;
  i64 inner = 0;
  i64 head = 0;
  i64 query = 0;
  i64 key = 0;

  /// The offset of query 0 and key 0.
  [[nodiscard]] FOVEAL_PORTABLE i64 offset(const Sequence& sequence, int head_index) const {
    return sequence.outer * outer + sequence.inner * inner + head_index * head;
  }
};

/// Row-major, with 0 for axes of size 1 so that they broadcast.
FOVEAL_PORTABLE BroadcastStrides contiguous_strides(const BroadcastShape& shape) {
  const i64 row = shape.keys;
  const i64 plane = row * shape.queries;
  const i64 entry = plane * shape.heads;
  const auto unless_single = [](int size, i64 stride) { return size == 1 ? 0 : stride; };
  return {.outer = unless_single(shape.outer, entry * shape.inner),
          .inner = unless_single(shape.inner, entry),
          .head = unless_single(shape.heads, plane),
          .query = unless_single(shape.queries, row),
          .key = unless_single(shape.keys, 1)};
}

}  // namespace foveal::rules
