// Which query and head a row of a tile stands for.
//
// A tile may pack the heads of a GQA group into its rows, with the head running fastest. It then reads each
// key once for the whole group, and a few queries are enough to fill it.
#pragma once

#include "kernels/tiles/store.cuh"
#include "rules/divisor.h"

namespace foveal {

struct RowPlace {
  int query;
  int head;

  FOVEAL_DEVICE static RowPlace packed(int row, int first_head, const Divisor& heads) {
    return {row / heads, first_head + row % heads};
  }

  /// Null past the sequence's end.
  template <class Element>
  [[nodiscard]] FOVEAL_DEVICE const Element* in(const Rows& tensor, const rules::Sequence& sequence) const {
    if (query >= sequence.queries.length) return nullptr;
    return tensor.row<Element>(sequence, head, sequence.queries.start + query);
  }
};

/// A thread's rows `row` and `row + 8`.
template <bool kPacked = false>
class QueryRows {
 public:
  FOVEAL_DEVICE QueryRows(const rules::Sequence& sequence, int head, int row,
                          const Divisor& packed_heads = {})
      : sequence_(sequence),
        upper_(kPacked ? RowPlace::packed(row, head, packed_heads) : RowPlace{row, head}),
        lower_(kPacked ? RowPlace::packed(row + 8, head, packed_heads) : RowPlace{row + 8, head}) {}

  FOVEAL_DEVICE QueryRows(const rules::Sequence& sequence, RowPlace upper, RowPlace lower)
    requires kPacked
      : sequence_(sequence), upper_(upper), lower_(lower) {}

  [[nodiscard]] FOVEAL_DEVICE int head(int half) const { return half == 0 ? upper_.head : lower_.head; }
  [[nodiscard]] FOVEAL_DEVICE int tensor_row(int half) const { return sequence_.queries.start + query(half); }
  [[nodiscard]] FOVEAL_DEVICE bool exists(int half) const { return query(half) < sequence_.queries.length; }

  template <class Element>
  [[nodiscard]] FOVEAL_DEVICE Element* in(const Rows& tensor, int half) const {
    if constexpr (kPacked) return tensor.row<Element>(sequence_, head(half), tensor_row(half));
    return tensor.row<Element>(sequence_, head(0), tensor_row(0)) + tensor.strides.row * 8 * half;
  }

  [[nodiscard]] FOVEAL_DEVICE StatsPlace stats_place(const Rows& lse, const Rows& stats, int half) const {
    return {lse, stats, sequence_, head(half), tensor_row(half)};
  }

  /// All lanes take part.
  template <class Element, int kColumns>
  FOVEAL_DEVICE void store(const Rows& tensor, const Accumulator<kColumns>& tile) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      store_row(in<Element>(tensor, half), exists(half) ? tensor.width : 0, tile, half);
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int query(int half) const { return half == 0 ? upper_.query : lower_.query; }

  rules::Sequence sequence_;
  RowPlace upper_;
  RowPlace lower_;
};

}  // namespace foveal
