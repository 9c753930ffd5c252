// What fp8 queries are multiplied by.
#pragma once

#include "rules/score.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// At most one of the two forms is given.
struct QueryScales {
  /// By sequence and key head.
  HeadValues by_head{};
  int group_size = 1;
  /// One for each row and head of q.
  const float* by_token = nullptr;
  Strides strides{};

  [[nodiscard]] FOVEAL_PORTABLE bool given() const { return by_head.given() || by_token != nullptr; }

  /// `tensor_row` includes the sequence's start.
  [[nodiscard]] FOVEAL_PORTABLE float at(const Sequence& sequence, int head, int tensor_row) const {
    if (by_token != nullptr) return by_token[strides.offset(sequence, head, tensor_row)];
    return by_head.given() ? by_head.at(sequence.batch, head / group_size) : 1;
  }
};

}  // namespace foveal::rules
