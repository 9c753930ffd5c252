// Where a forward kernel stores.
#pragma once

#include "kernels/tiles/rows.h"

namespace foveal {

struct ForwardResults {
  Rows out{};
  Rows residual{};
  Rows lse{};
  Rows stats{};
};

/// A row's softmax over some of its keys: m, and l = sum(exp(S - m)).
struct alignas(16) PartStats {
  float row_max;
  float sum;
  /// The largest score, which a lazy m may lie below. Only kernels that store it keep it.
  float largest;
};

/// What the parts of a split tile of queries leave to be merged. A part's number stands for the head.
struct ForwardParts {
  /// O in fp32, not yet divided by l.
  Rows out{};
  /// [parts, rows of a tile]
  PartStats* stats = nullptr;
};

}  // namespace foveal
