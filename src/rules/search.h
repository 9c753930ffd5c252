// Finds the sequence that something of a packed tensor belongs to.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// The last batch entry for which `starts_in_time` holds, or 0.
template <class Predicate>
FOVEAL_PORTABLE int last_batch_where(int batch_size, Predicate starts_in_time) {
  int low = 0;
  for (int high = batch_size; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (starts_in_time(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace foveal::rules
