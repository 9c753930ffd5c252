// Dropout: whether the probability at (query, key) is kept. A dropout rule is made for one head of one
// sequence, and its answer may depend on positions alone, never on tile shapes or the back end.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

struct NoDropout {
  FOVEAL_PORTABLE NoDropout(const Sequence& /*sequence*/, int /*head*/) {}

  [[nodiscard]] FOVEAL_PORTABLE static bool keeps(int /*query*/, int /*key*/) { return true; }

  /// What kept probabilities are multiplied by.
  [[nodiscard]] FOVEAL_PORTABLE static float gain() { return 1; }
};

}  // namespace foveal::rules
