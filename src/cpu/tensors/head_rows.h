// Addresses the rows of one head of one sequence.
#pragma once

#include "core/problem.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::cpu {

template <class Memory>
struct HeadRows {
  /// Row 0 is the first of `span`.
  HeadRows(const core::BasicRows<Memory>& rows, const rules::Sequence& sequence, rules::Span span, int head)
      : tensor(rows), first(rows.strides.offset(sequence, head, span.start)) {}

  template <class Element>
  [[nodiscard]] Element* at(int row, int channel = 0) const {
    return static_cast<Element*>(tensor.data) +
           (first + row * tensor.strides.row + channel * tensor.strides.channel);
  }

  [[nodiscard]] HeadRows from_channel(int channel) const {
    HeadRows rest = *this;
    rest.first += channel * tensor.strides.channel;
    return rest;
  }

  [[nodiscard]] bool given() const { return tensor.data != nullptr; }

  const core::BasicRows<Memory>& tensor;
  i64 first;
};

using InputHead = HeadRows<const void>;
using OutputHead = HeadRows<void>;

template <class Memory>
HeadRows<Memory> query_rows(const core::BasicRows<Memory>& rows, const rules::Sequence& sequence, int head) {
  return {rows, sequence, sequence.queries, head};
}

template <class Memory>
HeadRows<Memory> key_rows(const core::BasicRows<Memory>& rows, const rules::Sequence& sequence, int head) {
  return {rows, sequence, sequence.keys, head};
}

}  // namespace foveal::cpu
