// Where one head adds its share of the gradient of a bias or of the sinks.
#pragma once

#include <array>
#include <span>

#include "core/problem.h"
#include "cpu/tensors/elements.h"
#include "cpu/tensors/head_rows.h"
#include "rules/sequences.h"

namespace foveal::cpu {

struct HeadSums {
  /// Rows are queries and channels are keys. `data` is null where no gradient is wanted.
  core::OutputRows rows{};
  /// Overrides the dtype of `rows`.
  bool in_double = false;

  [[nodiscard]] bool given() const { return rows.data != nullptr; }

  /// Calls `function` with the type of the elements.
  template <class Function>
  [[gnu::always_inline]] void with_element(Function function) const {
    in_double ? function(Float64{}) : cpu::with_element(rows.dtype, function);
  }

  /// Adds one term for each of `keys`.
  void add(const rules::Sequence& sequence, int head, int query, std::span<const int> keys,
           const float* terms) const {
    const OutputHead sums(rows, sequence, {}, head);
    with_element([&]<class Element>(Element) {
      for (const int key : keys) {
        auto& sum = *sums.at<typename Element::Stored>(query, key);
        sum = Element::narrow(Element::widen(sum) + *terms++);
      }
    });
  }

  /// For sums with no key axis.
  void add(const rules::Sequence& sequence, int head, int query, float term) const {
    add(sequence, head, query, std::array{0}, &term);
  }
};

}  // namespace foveal::cpu
