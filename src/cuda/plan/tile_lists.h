// Plans the kernels that turn a mask's lists of blocks into lists of tiles.
#pragma once

#include "cuda/plan/attention.h"

namespace foveal::cuda {

struct PlannedTileLists {
  TileLists layout{};
  Address runs{};
  Address tiles{};

  [[nodiscard]] TileLists in(void* workspace) const {
    TileLists lists = layout;
    lists.runs = runs.in<Interval>(workspace);
    lists.tiles = tiles.in<ListedTile>(workspace);
    return lists;
  }
};

PlannedTileLists list_tiles(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape);

}  // namespace foveal::cuda
