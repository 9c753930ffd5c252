// Rings of shared-memory stages between a producing warp and the warps that consume them.
#pragma once

#include "kernels/families/sm90/tile_source.h"
#include "kernels/ptx/tma.cuh"
#include "kernels/tiles/shared_tile.cuh"

namespace foveal::sm90 {

/// Each lane of a warp that gathers arrives twice: for its copies, and for what it has written itself.
inline constexpr int kGatheringArrivals = 2 * ptx::kWarpSize;

/// A ring's barriers. They are kept apart from its stages, whose alignment would waste a kilobyte on them.
template <int kStages>
struct RingBarriers {
  ptx::Mbarrier filled[kStages];
  ptx::Mbarrier drained[kStages];

  /// Each thread that writes to a stage arrives, and so does each that starts copies by TMA.
  FOVEAL_DEVICE void init(int consumer_warps, int producer_arrivals = 1) {
    FOVEAL_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(producer_arrivals);
      drained[stage].init(consumer_warps * ptx::kWarpSize);
    }
  }
};

/// One warp's position in a ring. A producer repeats claim, fill, publish; a consumer repeats wait, use,
/// release. All lanes make every call, and each arrives for itself: that costs no more than electing one, and
/// racecheck can follow it.
template <class Stage, int kStages>
class Ring {
 public:
  FOVEAL_DEVICE Ring(Stage* stages, RingBarriers<kStages>& barriers) : stages_(stages), barriers_(barriers) {}

  [[nodiscard]] FOVEAL_DEVICE u32 index() const { return count_ % kStages; }
  [[nodiscard]] FOVEAL_DEVICE Stage& stage() const { return stages_[index()]; }

  /// Waits until the stage is free.
  FOVEAL_DEVICE Stage& claim() {
    barriers_.drained[index()].wait(lap() ^ 1);
    return stage();
  }

  /// Announces what this warp has written to the stage.
  FOVEAL_DEVICE void publish() {
    barriers_.filled[index()].arrive();
    advance();
  }

  /// The same, once this warp's cp.async copies have landed.
  FOVEAL_DEVICE void publish_gathered() {
    barriers_.filled[index()].arrive_after_copies();
    publish();
  }

  /// One lane calls start_copies(barrier), and the stage is announced when that many bytes have landed.
  template <class StartCopies>
  FOVEAL_DEVICE void publish_copies(u32 bytes, StartCopies start_copies) {
    ptx::sync_warp();
    if (ptx::elect_one()) {
      barriers_.filled[index()].arrive_expecting(bytes);
      start_copies(barriers_.filled[index()]);
    }
    advance();
  }

  /// The same, with a note for the consumers that goes into this stage's entry of `notes`.
  template <class Note, class StartCopies>
  FOVEAL_DEVICE void publish_copies(u32 bytes, Note* notes, const Note& note, StartCopies start_copies) {
    if (ptx::elect_one()) notes[index()] = note;
    publish_copies(bytes, start_copies);
  }

  /// For copies that the caller starts: the stage is announced when that many bytes have reached the barrier.
  FOVEAL_DEVICE ptx::Mbarrier& expect_copies(u32 bytes) {
    ptx::Mbarrier& barrier = barriers_.filled[index()];
    publish_copies(bytes, [](ptx::Mbarrier& /*barrier*/) {});
    return barrier;
  }

  FOVEAL_DEVICE Stage& wait() {
    barriers_.filled[index()].wait(lap());
    return stage();
  }

  FOVEAL_DEVICE void release() {
    barriers_.drained[index()].arrive();
    advance();
  }

  /// For a consumer that has no use for the stage.
  FOVEAL_DEVICE void skip() { wait(), release(); }

  /// For a warp that is not among those that release the stage.
  FOVEAL_DEVICE void pass() { advance(); }

  /// For rings that go round together. Telling the compiler so saves a register.
  template <class Other>
  FOVEAL_DEVICE void keep_pace_with(const Ring<Other, kStages>& other) {
    count_ = other.count_;
  }

 private:
  template <class, int>
  friend class Ring;

  /// The count must wrap round on a whole lap, which it does by itself for a power of two.
  FOVEAL_DEVICE void advance() {
    if (++count_ == 2 * kStages && (kStages & (kStages - 1)) != 0) count_ = 0;
  }

  [[nodiscard]] FOVEAL_DEVICE u32 lap() const { return count_ / kStages % 2; }

  Stage* stages_;
  RingBarriers<kStages>& barriers_;
  u32 count_ = 0;
};

/// Starts copying one box of rows from `origin` to the tile's rows from `tile_row`, a multiple of 8.
template <class Tile>
FOVEAL_DEVICE void copy_box(Tile& tile, int tile_row, const TileSource& source, TileOrigin origin,
                            ptx::Mbarrier& barrier, int first_column = 0) {
  FOVEAL_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::load_box(tile.address() + panel * Tile::kPanelBytes + tile_row * Tile::kRowBytes, source.map,
                  barrier, first_column + panel * Tile::kPanelColumns, origin.row, origin.fine,
                  origin.coarse);
  }
}

/// Starts copying the rows from `first_row` of a sequence. The barrier must expect sizeof(tile) bytes.
template <class Tile>
FOVEAL_DEVICE void copy_tile(Tile& tile, const TileSource& source, TileOrigin origin, int first_row,
                             ptx::Mbarrier& barrier, int first_column = 0) {
  copy_box(tile, 0, source, {origin.row + first_row, origin.fine, origin.coarse}, barrier, first_column);
}

/// Fills a ring's next stage with one tile.
template <class Tile, int kStages>
FOVEAL_DEVICE void load_tile(Ring<Tile, kStages>& ring, const TileSource& source, TileOrigin origin,
                             int first_row, int first_column = 0) {
  Tile& tile = ring.claim();
  ring.publish_copies(sizeof(Tile), [&](ptx::Mbarrier& barrier) {
    copy_tile(tile, source, origin, first_row, barrier, first_column);
  });
}

/// A warp writes its tile to `room` in shared memory, as fp32 sums in global memory have it.
template <int kColumns>
FOVEAL_DEVICE void write_in_register_order(u32 room, const Accumulator<kColumns>& tile) {
  FOVEAL_UNROLL
  for (int i = 0; i < kColumns / 8; ++i)
    ptx::store_floats(room + (i * ptx::kWarpSize + ptx::lane()) * 16, &tile.values[i64{4} * i]);
}

}  // namespace foveal::sm90
