// Cuts a backward's tiles of keys into Portions.
#pragma once

#include "cuda/plan/launch_plan.h"
#include "kernels/schedule/portion.h"

namespace foveal::cuda {

struct Portions {
  /// The key heads of all sequences, and the most in one portion.
  int all_heads;
  int heads;
  int tile_stride;
  /// Each tile is split into this many.
  int parts = 1;
  /// Whether those heads are counted with the batch running fastest, as in Schedule.
  bool batch_first = false;

  [[nodiscard]] int count() const { return ceil_div(all_heads, heads) * tile_stride; }

  /// The portions of one head follow each other.
  Portion operator[](int index) const {
    const int first_head = index / tile_stride * heads;
    return {first_head, lesser(heads, all_heads - first_head), index % tile_stride, tile_stride};
  }
};

/// A kernel that is launched for each portion.
struct PlannedPortions {
  Portions portions;
  /// A cleared ScheduleState for each.
  Address states;
};

}  // namespace foveal::cuda
