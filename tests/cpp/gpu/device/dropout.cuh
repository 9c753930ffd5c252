// Draws a tile's keep bits and applies them.
#pragma once

#include "block.cuh"
#include "kernels/scores/dropout.cuh"

namespace foveal::test {

template <class Config>
struct Drop {
  using Params = DropParams;
  using Tile = Accumulator<Config::kColumns>;

  FOVEAL_DEVICE static void run(const Params& params) {
    const rules::Dropout dropout(params.terms, params.origin, params.sequence, params.head);
    const int row = params.first_row + ptx::warp_index() * kWarpRows + row_in_warp();
    KeptSlots<Config::kColumns, Config::kTransposed> kept;
    kept.draw(dropout, {row, params.first_column});
    auto tile = read_fragment<Tile>(params.fragments);
    kept.drop(tile);
    reinterpret_cast<Tile*>(params.fragments)[ptx::thread_index()] = tile;
  }
};

}  // namespace foveal::test
