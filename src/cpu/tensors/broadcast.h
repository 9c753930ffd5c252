// Addresses the tensors that are broadcast to the scores: dense masks, biases and their gradients.
#pragma once

#include "core/problem.h"
#include "rules/broadcast.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// The same tensor with queries for rows and keys for channels.
template <class Memory>
core::BasicRows<Memory> as_rows(const core::BasicBroadcast<Memory>& tensor) {
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .strides = {.outer = tensor.strides.outer,
                      .inner = tensor.strides.inner,
                      .row = tensor.strides.query,
                      .head = tensor.strides.head,
                      .channel = tensor.strides.key}};
}

/// The rows along the key axis; none if they are empty.
inline i64 row_count(const rules::BroadcastShape& shape) {
  return shape.keys == 0 ? 0 : shape.size() / shape.keys;
}

/// Where one of those rows lies.
struct BroadcastRow {
  BroadcastRow(const rules::BroadcastShape& shape, i64 index)
      : outer(index / shape.queries / shape.heads / shape.inner),
        inner(index / shape.queries / shape.heads % shape.inner),
        head(index / shape.queries % shape.heads),
        query(static_cast<int>(index % shape.queries)) {}

  [[nodiscard]] i64 offset(const rules::BroadcastStrides& strides) const {
    return outer * strides.outer + inner * strides.inner + head * strides.head + query * strides.query;
  }

  i64 outer;
  i64 inner;
  i64 head;
  int query;
};

}  // namespace foveal::cpu
