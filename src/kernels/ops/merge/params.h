// The argument of the kernel that merges results. The host fills it in, so this is plain C++.
#pragma once

#include "kernels/tiles/rows.h"

namespace foveal::merging {

inline constexpr int kThreads = 256;
inline constexpr int kMaxParts = 16;

struct Part {
  Rows out{};
  Rows lse{};
};

struct Params {
  int batch_size = 0;
  int rows = 0;
  int heads = 0;
  Part result{};
  Part parts[kMaxParts] = {};
};

}  // namespace foveal::merging
