// Rings of shared-memory stages between one producing thread and the warps that consume them.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/tile_source.h"
#include "kernels/tiles/shared_tile.cuh"

namespace foveal::sm90 {

/// A ring's barriers. They are kept apart from its stages, whose alignment would waste a kilobyte on them.
template <int kStages>
struct RingBarriers {
  ptx::Mbarrier filled[kStages];
  ptx::Mbarrier drained[kStages];

  FOVEAL_DEVICE void init(int consumer_warps) {
    FOVEAL_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(1);
      drained[stage].init(consumer_warps);
    }
  }
};

/// One party's position in a ring. The producer repeats claim, fill, advance; each consumer warp repeats wait,
/// use, release.
template <class Stage, int kStages>
class Ring {
 public:
  FOVEAL_DEVICE Ring(Stage (&stages)[kStages], RingBarriers<kStages>& barriers)
      : stages_(stages), barriers_(barriers) {}

  [[nodiscard]] FOVEAL_DEVICE u32 index() const { return count_ % kStages; }
  [[nodiscard]] FOVEAL_DEVICE Stage& stage() const { return stages_[index()]; }

  /// Waits until the stage is free, and returns the barrier on which to announce its new contents.
  FOVEAL_DEVICE ptx::Mbarrier& claim() {
    barriers_.drained[index()].wait(lap() ^ 1);
    return barriers_.filled[index()];
  }

  FOVEAL_DEVICE void advance() {
    ++count_;
    // Other ring sizes do not divide 2^32.
    if constexpr ((kStages & (kStages - 1)) != 0) count_ = count_ == 2 * kStages ? 0 : count_;
  }

  FOVEAL_DEVICE Stage& wait() {
    barriers_.filled[index()].wait(lap());
    return stage();
  }

  FOVEAL_DEVICE void release() {
    if (ptx::elect_one()) barriers_.drained[index()].arrive();
    advance();
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE u32 lap() const { return count_ / kStages % 2; }

  Stage* stages_;
  RingBarriers<kStages>& barriers_;
  u32 count_ = 0;
};

/// Starts copying the rows from `first_row` of a sequence. The barrier must expect sizeof(tile) bytes.
template <class Tile>
FOVEAL_DEVICE void copy_tile(Tile& tile, const TileSource& source, TileOrigin origin, int first_row,
                             ptx::Mbarrier& barrier) {
  FOVEAL_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::load_box(tile.address() + panel * Tile::kPanelBytes, source.map, barrier, panel * Tile::kPanelColumns,
                  origin.row + first_row, origin.fine, origin.coarse);
  }
}

/// Fills a ring's next stage with one tile.
template <class Tile, int kStages>
FOVEAL_DEVICE void load_tile(Ring<Tile, kStages>& ring, const TileSource& source, TileOrigin origin,
                             int first_row) {
  ptx::Mbarrier& filled = ring.claim();
  filled.arrive_expecting(sizeof(Tile));
  copy_tile(ring.stage(), source, origin, first_row, filled);
  ring.advance();
}

/// Brings a tile into L2 while its stage is still in use.
template <class Tile>
FOVEAL_DEVICE void prefetch_tile(const TileSource& source, TileOrigin origin, int first_row) {
  FOVEAL_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::prefetch_box(source.map, panel * Tile::kPanelColumns, origin.row + first_row, origin.fine, origin.coarse);
  }
}

}  // namespace foveal::sm90
