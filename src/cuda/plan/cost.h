// Estimates how long a persistent kernel's busiest block would take, to choose among ways of cutting its
// work. It goes by the tensors' shapes alone, so a wrong hint cannot slow a call or change its bits.
#pragma once

#include "cuda/plan/attention.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

/// The mean length of packed sequences, and otherwise the longest possible. Under key_indices, the keys are
/// the entries of a list.
int typical_queries(const core::Problem& problem);
int typical_keys(const core::Problem& problem);

/// The most keys that the band lets one query see, which is rules::kMaxRows or more without a window.
i64 band_width(const core::Problem& problem);

struct WorkShape {
  Owner owner;
  int tile_rows;
  /// Starting and ending an item take as long as this many streamed rows.
  int overhead;
  /// The items that each tile makes.
  int parts = 1;
  int packed_heads = 1;
  /// The streamed rows come in steps of this many.
  int step_rows = 1;
};

/// In streamed rows. Sparse masks are not taken into account.
double busiest_load(const core::Problem& problem, const DeviceInfo& device, const WorkShape& shape);

/// Whether sequences are so short and so many that starting their items would take most of the time.
bool is_crowd_of_tiny(const core::Problem& problem, const DeviceInfo& device);

}  // namespace foveal::cuda
