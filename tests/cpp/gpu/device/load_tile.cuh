// Loads a tile with TMA and returns its image.
#pragma once

#include "block.cuh"
#include "kernels/families/sm90/pipeline.cuh"

namespace foveal::test {

template <class Config>
struct LoadTile {
  using Params = LoadTileParams;
  using Tile = SharedTile<f16, Config::kRows, Config::kColumns>;

  struct Shared {
    Tile tiles[1];
    sm90::RingBarriers<1> barriers;
  };

  FOVEAL_DEVICE static void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    poison(shared.tiles);
    if (ptx::thread_index() == 0) shared.barriers.init(1);
    publish();

    if (ptx::warp_index() == 0) {
      const TileRequest request = params.requests[ptx::block_index()];
      const auto origin = params.source.origin(request.sequence, request.sequence.keys, request.head);
      sm90::Ring producer(shared.tiles, shared.barriers);
      sm90::load_tile(producer, params.source, origin, request.first_row);
    }
    sm90::Ring consumer(shared.tiles, shared.barriers);
    copy_bytes(params.images + ptx::block_index() * (sizeof(Tile) / 2), &consumer.wait(), sizeof(Tile));
  }
};

}  // namespace foveal::test
