// Addresses the tensors that are broadcast to the scores: dense masks, biases and their gradients.
#pragma once

#include "core/problem.h"
#include "rules/grid.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// The same tensor with queries for rows and keys for channels.
template <class Memory>
core::BasicRows<Memory> as_rows(const core::BasicGrid<Memory>& grid) {
  return {.data = grid.data,
          .dtype = grid.dtype,
          .strides = {.outer = grid.strides.outer,
                      .inner = grid.strides.inner,
                      .row = grid.strides.query,
                      .head = grid.strides.head,
                      .channel = grid.strides.key}};
}

/// The rows along the key axis; none if they are empty.
inline i64 row_count(const rules::GridShape& shape) {
  return shape.keys == 0 ? 0 : shape.size() / shape.keys;
}

/// Where one of those rows lies.
struct GridRow {
  GridRow(const rules::GridShape& shape, i64 index)
      : outer(index / shape.queries / shape.heads / shape.inner),
        inner(index / shape.queries / shape.heads % shape.inner),
        head(index / shape.queries % shape.heads),
        query(static_cast<int>(index % shape.queries)) {}

  [[nodiscard]] i64 offset(const rules::GridStrides& strides) const {
    return outer * strides.outer + inner * strides.inner + head * strides.head + query * strides.query;
  }

  i64 outer;
  i64 inner;
  i64 head;
  int query;
};

}  // namespace foveal::cpu
