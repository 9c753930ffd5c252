// Decides which kernel computes which sequences of a forward call.
#pragma once

#include "core/problem.h"

namespace foveal::cuda::sm90 {

/// Sequences go by their number of queries, which only the device may know, so a call can need two launches.
struct Routing {
  /// For the decode kernel, with tiles made for `expected_queries`. Empty if there is no such launch.
  Interval few{};
  int expected_queries = 0;
  /// For the forward kernel. If that cannot read the keys, `obstacle` says why, and the decode kernel takes
  /// these too, with its tallest tiles.
  Interval many{};
  const char* obstacle = nullptr;
};

Routing route(const core::Problem& problem);

}  // namespace foveal::cuda::sm90
