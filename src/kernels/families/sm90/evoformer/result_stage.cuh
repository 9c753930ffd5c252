// How results leave Hopper's Evoformer kernels. TMA may read what threads have written only after a fence,
// which takes hundreds of cycles. So a warpgroup only fills a stage, and a store warp of its own does the
// rest.
#pragma once

#include "kernels/families/sm90/evoformer/items.cuh"

namespace foveal::sm90 {

/// What the stage holds.
struct ResultNote {
  static constexpr int kNone = -1;

  /// With none, the store warp stops.
  int item = kNone;
  /// The step whose additions to the pair bias's gradient these are. With none, they are the item's results.
  int step = kNone;
};

template <class Element, int kTiles>
class ResultStage {
 public:
  using Tile = HeadRows<Element, kWarpgroupRows>;
  using Tiles = Tile[kTiles];

  struct Barriers {
    RingBarriers<1> ring;
    ResultNote note;

    FOVEAL_DEVICE void init() { ring.init(1, ptx::kWarpgroupSize); }
  };

  FOVEAL_DEVICE ResultStage(Tiles& tiles, Barriers& barriers)
      : ring_(&tiles, barriers.ring), note_(barriers.note) {}

  /// Each warp of the warpgroup calls write(tiles), for its own rows.
  template <class Write>
  FOVEAL_DEVICE void fill(ResultNote note, Write write) {
    write(ring_.claim());
    if (ptx::thread_index() % ptx::kWarpgroupSize == 0) note_ = note;
    ring_.publish();
  }

  FOVEAL_DEVICE void close() {
    fill({}, [](Tiles& /*tiles*/) {});
  }

  /// The store warp's life. One lane calls start_copies(note, tiles).
  template <class StartCopies>
  FOVEAL_DEVICE void drain(StartCopies start_copies) {
    for (ring_.wait(); note_.item != ResultNote::kNone; ring_.wait()) {
      ptx::fence_async_proxy();
      if (ptx::elect_one()) start_copies(note_, ring_.stage()), ptx::commit_stores();
      ptx::wait_store_sources();
      ptx::sync_warp();
      ring_.release();
    }
    ptx::wait_stores();
  }

 private:
  Ring<Tiles, 1> ring_;
  ResultNote& note_;
};

/// TMA stops at the end of a row and of a sequence.
template <class Tile>
FOVEAL_DEVICE void store_tile(const Tile& tile, const TileSource& tensor, TileOrigin origin, int first_row) {
  ptx::store_box(tensor.map, tile.address(), 0, origin.row + first_row, origin.fine, origin.coarse);
}

}  // namespace foveal::sm90
