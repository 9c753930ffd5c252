// The forward's epilogue stores O through shared memory and TMA where there is room, and otherwise straight
// from registers. A stage that holds only half of the channels is used twice.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal::sm90 {

template <class Config>
class StagedResult {
  using Result = typename Config::Result;
  using Out = Accumulator<Config::kValueSize>;

  static constexpr int kChannels = Config::kStagedChannels;
  static constexpr bool kStaged = kChannels > 0;
  static_assert(!kStaged || 2 * kChannels >= Config::kValueSize);
  static_assert(!(kStaged && Config::kPacksHeads), "packed rows are no box");

  using Tile = SharedTile<Result, Config::kTileQueries, kStaged ? kChannels : 16>;

  struct Stage {
    Tile result;
  };

  /// A carry whose first channels are in the stage.
  struct DividedCarry {
    const StagedResult& stage;
    Carry<Config::kValueSize>& rest;

    [[nodiscard]] FOVEAL_DEVICE FourWords read(int index) const {
      return 16 * index < kChannels ? stage.read(index) : rest.read(index);
    }

    FOVEAL_DEVICE void write(int index, const FourWords& piece) const {
      16 * index < kChannels ? stage.write(index, piece) : rest.write(index, piece);
    }
  };

 public:
  /// A base for the kernel's Tiles.
  using Tiles = IfPresent<kStaged, Stage>;

  FOVEAL_DEVICE StagedResult(Tiles& tiles, WarpCoords coords) : tiles_(tiles), coords_(coords) {}

  FOVEAL_DEVICE void store(const ForwardParams& params, const Work& work,
                           const QueryRows<Config::kPacksHeads>& rows, const Out& out) const {
    if constexpr (kStaged) {
      const TileOrigin origin = params.out_tiles.origin(work.sequence, work.sequence.queries, work.head);
      const int first_row = work.first_row;
      store_channels<0>(params.out_tiles, origin, first_row, out);
      if constexpr (kChannels < Config::kValueSize)
        store_channels<kChannels>(params.out_tiles, origin, first_row, out);
    } else {
      rows.template store<Result>(params.results.out, out);
    }
  }

  /// Until the result is ready, this warp's rows of the stage are a faster room for its carry.
  FOVEAL_DEVICE decltype(auto) room_for_carry(Carry<Config::kValueSize>& local) const {
    if constexpr (kChannels == Config::kValueSize) {
      // A DividedCarry would do, but ptxas then schedules the tuned main loop differently.
      return *this;
    } else if constexpr (kStaged) {
      return DividedCarry{*this, local};
    } else {
      return local;
    }
  }

  [[nodiscard]] FOVEAL_DEVICE FourWords read(int index) const { return carried(index); }

  FOVEAL_DEVICE void write(int index, const FourWords& piece) const {
    if (index == 0) await_stage();
    carried(index) = piece;
  }

  /// Shared memory must outlive the last copies.
  FOVEAL_DEVICE void retire() const {
    if constexpr (kStaged) ptx::wait_stores();
  }

 private:
  /// Each warp hands over its own rows, with no barrier.
  template <int kFirst>
  FOVEAL_DEVICE void store_channels(const TileSource& target, TileOrigin origin, int first_row,
                                    const Out& out) const {
    constexpr int kWidth = lesser(kChannels, Config::kValueSize - kFirst);
    Tile& tile = tiles_.result;
    await_stage();
    tile.write_rows(coords_.warp_row(), to_operand<Result>(out.template columns<kWidth>(kFirst)));
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (!ptx::elect_one()) return;
    FOVEAL_UNROLL
    for (int panel = 0; panel < ceil_div(kWidth, Tile::kPanelColumns); ++panel) {
      ptx::store_box(target.map,
                     tile.address() + panel * Tile::kPanelBytes + coords_.warp_row() * Tile::kRowBytes,
                     kFirst + panel * Tile::kPanelColumns, origin.row + first_row + coords_.warp_row(),
                     origin.fine, origin.coarse);
    }
    ptx::commit_stores();
  }

  FOVEAL_DEVICE static void await_stage() {
    ptx::wait_store_sources();
    ptx::sync_warp();
  }

  [[nodiscard]] FOVEAL_DEVICE FourWords& carried(int index) const {
    auto* pieces = reinterpret_cast<FourWords*>(tiles_.result.storage[index / 4][coords_.warp_row()]);
    return pieces[index % 4 * ptx::kWarpSize + ptx::lane()];
  }

  Tiles& tiles_;
  WarpCoords coords_;
};

}  // namespace foveal::sm90
