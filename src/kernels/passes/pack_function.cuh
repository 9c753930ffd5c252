// Where all heads have the same masks, this evaluates the mask function for them once. It takes the walk that
// the attention kernel will, and packs each tile's first few partial steps into bits.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/schedule/tile_walk.cuh"

namespace foveal::passes {

template <class Config>
concept PackFunctionConfig = MaskConfig<Config> && requires {
  typename Config::MaskFunction;  // As in ScoreConfig.
};

template <PackFunctionConfig Config>
struct PackFunction {
  using Params = PlanWorkParams;

  /// A block has a warp for each strip of a tile's rows.
  FOVEAL_DEVICE static void run(const Params& params) {
    constexpr int kColumns = Config::kOwnsKeys ? Config::kTileQueries : Config::kTileKeys;
    ptx::follow_previous_kernel();
    const Attention& attention = params.attention;
    const CountedTile tile = params.schedule.counts.tiles[ptx::block_index() / kPackingShares];
    const Work work{.sequence = attention.sequences[tile.batch],
                    .first_row = tile.first_row,
                    .steps = tile.steps,
                    .hidden_candidates = tile.hidden_candidates};
    if (work.steps == 0) return;
    const int row = work.first_row + ptx::warp_index() * kWarpRows + row_in_warp();
    TileWalk<Config>(attention, work).for_each([&](Step step, int /*index*/) {
      const int number = step.tests / kPackedStep;
      if (number == 0 || step.head != 0 || number % kPackingShares != ptx::block_index() % kPackingShares)
        return;
      BlockTests<Config, kColumns, Config::kOwnsKeys>(attention, work.sequence, 0, {row, step.first_row},
                                                      step.tests)
          .pack();
    });
  }
};

}  // namespace foveal::passes
