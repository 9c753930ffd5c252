// The table in which a back end classifies the blocks of a mask function that comes with no block mask.
#pragma once

#include <optional>

#include "core/problem.h"

namespace foveal::core {

struct OwnClasses {
  /// Its `data` is left to the caller.
  rules::BlockClasses classes{};
  i64 bytes = 0;
};

/// It has a byte for each block. None if the call needs no such table.
std::optional<OwnClasses> lay_out_classes(const Problem& problem, int block_queries, int block_keys);

/// The sequences that have rows of their own in a table: all, or only the first.
inline int classified_sequences(const Problem& problem, const rules::BlockClasses& classes) {
  return classes.strides.batch == 0 ? lesser(problem.sequences.batch_size, 1) : problem.sequences.batch_size;
}

}  // namespace foveal::core
