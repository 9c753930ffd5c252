// Estimates how long a persistent kernel's busiest block would take, to choose among ways of cutting its
// work.
#pragma once

#include "cuda/plan/attention.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

int typical_queries(const core::Problem& problem);
int typical_keys(const core::Problem& problem);

struct WorkShape {
  Owner owner;
  int tile_rows;
  /// Starting and ending an item take as long as this many streamed rows.
  int overhead;
  /// The items that each tile makes.
  int parts = 1;
};

/// In streamed rows. Sparse masks are not taken into account.
double busiest_load(const core::Problem& problem, const DeviceInfo& device, const WorkShape& shape);

}  // namespace foveal::cuda
