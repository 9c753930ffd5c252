// A bias that varies by query and key comes through a ring of its own, like any other tile.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"

namespace foveal::sm90 {

template <class Config>
class StagedBias {
  static constexpr bool kPresent = Config::kBiasStages > 0;
  static constexpr int kStages = kPresent ? Config::kBiasStages : 1;

  using Element = typename Config::StagedElement;
  using Tile = SharedTile<Element, Config::kTileQueries, Config::kTileKeys>;

  struct Stages {
    Tile bias[kStages];
  };

 public:
  /// A base for the kernel's Tiles.
  using Tiles = IfPresent<kPresent, Stages>;
  using Barriers = RingBarriers<kStages>;

  FOVEAL_DEVICE StagedBias(Tiles& tiles, Barriers& barriers) : ring_(stages_of(tiles), barriers) {}

  FOVEAL_DEVICE void load(const TileSource& source, const Work& work, Step step) {
    if constexpr (kPresent) {
      const TileOrigin origin = source.origin(work.sequence, {0, work.sequence.queries.length}, step.head);
      load_tile(ring_, source, origin, Config::kOwnsKeys ? step.first_row : work.first_row,
                Config::kOwnsKeys ? work.first_row : step.first_row);
    }
  }

  /// For TileRules::make_logits. Call `release` after that.
  [[nodiscard]] FOVEAL_DEVICE auto reader(WarpCoords coords) {
    return [this, coords] {
      if constexpr (kSame<Element, float>) {
        return [&tile = ring_.wait(), coords](int half, int slot) {
          const int first_row = coords.warp_row() + 8 * half;
          if constexpr (Config::kOwnsKeys) {
            return tile.template in_block<float>(slot / 2 * 8, first_row, column_of(slot % 2), row_in_warp());
          } else {
            return tile
                .template in_block<Vector<float, 2>>(first_row, slot / 2 * 8, row_in_warp(), column_of(0))
                .values[slot % 2];
          }
        };
      } else if constexpr (Config::kOwnsKeys) {
        return ring_.wait().read_columns(coords.warp_row());
      } else {
        return ring_.wait().read_rows(coords.warp_row());
      }
    };
  }

  FOVEAL_DEVICE void release() {
    if constexpr (kPresent) {
      ptx::fence_async_proxy();
      ring_.release();
    }
  }

  /// For a consumer that has no use for a step.
  FOVEAL_DEVICE void skip() {
    if constexpr (kPresent) ring_.skip();
  }

 private:
  FOVEAL_DEVICE static Tile* stages_of(Tiles& tiles) {
    if constexpr (kPresent) return tiles.bias;
    return nullptr;
  }

  Ring<Tile, kStages> ring_;
};

}  // namespace foveal::sm90
