// Plans the pre-passes that classify a sparse mask's tiles.
#pragma once

#include "cuda/plan/tile_lists.h"

namespace foveal::cuda {

/// The Attention of the kernels that use one shape of tile.
class PlannedAttention {
 public:
  PlannedAttention(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape);

  [[nodiscard]] const Attention& without_tables() const { return attention_; }
  [[nodiscard]] Attention in(void* workspace) const;

 private:
  void summarise_columns(LaunchPlan& plan, const TileShape& shape);
  void classify_dense(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape);
  void classify_own_blocks(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape);

  void reserve_function_steps(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape);

  Attention attention_;
  Address hidden_{};
  Address bounds_{};
  Address classes_{};
  Address visible_slots_{};
  Address function_slots_{};
  Address block_classes_{.pointer = attention_.mask.block_classes.data};
  PlannedTileLists lists_{};
};

}  // namespace foveal::cuda
