// Counts the steps of every tile, by the walk that the attention kernel will take. One warp
// takes one tile.
#pragma once

#include "kernels/support/params.h"
#include "kernels/support/search.cuh"
#include "kernels/tile_walk.cuh"

namespace foveal::support {

template <class Config>
struct SurveyTiles {
  using Params = PlanWorkParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Schedule& schedule = params.schedule;
    const rules::Sequences& sequences = params.attention.sequences;
    const int index = ptx::block_index() * kWarps + ptx::warp_index();
    if (index >= schedule.survey.tile_count) return;
    const NumberedTile tile(sequences, schedule.owned(sequences), schedule.tile_rows, schedule.survey.heads,
                            index);
    const int first_row = schedule.tiles_of(tile.sequence) > 0 ? tile.first_row : Work::kSkip;
    const Work work{.sequence = tile.sequence, .head = tile.head, .first_row = first_row};
    const SurveyedTile surveyed = TileWalk<Config>(params.attention, work).survey();
    if (ptx::lane() == 0) schedule.survey.tiles[index] = surveyed;
  }
};

}  // namespace foveal::support
