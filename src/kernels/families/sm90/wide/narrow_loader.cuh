// A loader for an fp8 cache; see kv_loaders.cuh. Shared memory has no room for a narrow copy of a wide tile,
// so the bytes land in the last panels of the tile itself, and are widened there from the first to the last.
// Mixed keys are k = [narrow * scales, tail].
#pragma once

#include "kernels/families/sm90/wide/named_keys.cuh"

namespace foveal::sm90::wide {

/// A step's place among those whose copies overlap.
struct Turn {
  bool first = true;
  bool last = true;
};

template <class Config, class Halves>
class NarrowLoader : public RowLoader<Config> {
 public:
  using Place = KeyPlace<Config::kPaged>;

  /// Widens the step before, and begins the copies to the next stage of each half. The halves take turns, so
  /// that one's copies are in flight while the other is widened.
  template <class Claimed>
  FOVEAL_DEVICE void load(Halves& rings, const ForwardParams& params, const Rows& rows, const Work& work,
                          const Place& place, int share, Turn turn, Claimed claimed) {
    const int first_row = share * kWarpRows;
    if (!turn.first) upper_.template finish<1>(rings.upper, first_row);
    const Key key = pieces_of(params, rows, work, place);
    upper_.start(rings.upper.claim(), first_row, params, key, rows.width);
    claimed();
    if (!turn.first) lower_.template finish<1>(rings.lower, first_row);
    lower_.start(rings.lower.claim(), first_row, params, key, rows.width);
    if (!turn.last) return;
    upper_.template finish<1>(rings.upper, first_row);
    lower_.template finish<0>(rings.lower, first_row);
  }

 private:
  static_assert(Config::kTileKeys == kWarpsInGroup * kWarpRows);
  static constexpr bool kScaled = Config::kScaledRun > 0;

  using Element = typename Config::Element;
  using Narrow = Either<kScaled, e4m3, typename Config::Cached>;
  using Scale = Either<Config::kExponentScales, unsigned char, float>;

  /// The pieces of this lane's row. All three are null for none.
  struct Key {
    const Narrow* bytes;
    const Scale* scales;
    const Element* tail;
  };

  /// A warp's 16 rows of a tile that has the channels from kFirst on. Eight lanes widen eight rows' pieces,
  /// so that they fall in different banks.
  template <class Tile, int kFirst>
  class Half {
   public:
    FOVEAL_DEVICE void start(Tile& tile, int first_row, const ForwardParams& params, const Key& key,
                             int width) {
      const auto* pairs =
          key.bytes == nullptr ? nullptr : reinterpret_cast<const Element*>(key.bytes + kFirst);
      gather_rows<kWarpRows, 16, ptx::Reuse::likely>(panels<kPanels - kLanding, kPanels>(tile), first_row,
                                                     pairs, (width - kFirst) / 2);
      if constexpr (kPanels < Tile::kPanels)
        gather_rows<kWarpRows, 16, ptx::Reuse::likely>(panels<kPanels, Tile::kPanels>(tile), first_row,
                                                       key.tail, params.tail.width);
      ptx::commit_copies();
      FOVEAL_UNROLL
      for (int half = 0; half < 2 && kScaled; ++half) {
        const Scale* of_row = ptx::value_of_lane(key.scales, row() + 8 * half);
        FOVEAL_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          if (!begins_run(panel)) continue;
          const i64 offset = (kFirst + 64 * panel) / kRun * params.k_scales.strides.channel;
          scales_[panel][half] = of_row == nullptr ? Scale{} : of_row[offset];
        }
      }
    }

    /// Widens and publishes the stage. kLater groups of copies have been started since its own.
    template <int kLater, int kStages>
    FOVEAL_DEVICE void finish(Ring<Tile, kStages>& ring, int first_row) {
      Tile& tile = ring.stage();
      ptx::wait_copies<kLater>();
      ptx::sync_warp();
      FOVEAL_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        FourWords bytes[2];
        FOVEAL_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int landed = 64 * (kPanels - kLanding) + 32 * panel;
          bytes[half] = tile.template in_block<FourWords>(first_row + 8 * half, landed, row(), 8 * piece());
          if (!begins_run(panel)) scales_[panel][half] = scales_[panel - 1][half];
        }
        // The last panels overwrite bytes that other lanes have read.
        if (panel >= kPanels - kLanding) ptx::sync_warp();
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Scale scale = scales_[panel][i / 2];
          tile.template in_block<FourWords>(first_row + 8 * (i / 2), 64 * panel + 8 * (i % 2), row(),
                                            16 * piece()) =
              kScaled ? dequantised<Element, Narrow>(bytes[i / 2], i % 2,
                                                     Config::kExponentScales ? power_of_two(scale) : scale)
                      : widened<Element, Narrow>(bytes[i / 2], i % 2);
        }
      }
      ptx::fence_async_proxy();
      ring.publish();
    }

   private:
    /// The panels of narrow channels, and those that their bytes take.
    static constexpr int kPanels = lesser(Tile::kPanels, ceil_div(Config::kNarrowChannels - kFirst, 64));
    static constexpr int kLanding = ceil_div(kPanels, 2);
    static constexpr int kRun = greater(Config::kScaledRun, 64);

    template <int kFrom, int kTo>
    FOVEAL_DEVICE static auto& panels(Tile& tile) {
      return *reinterpret_cast<SharedTile<Element, Config::kTileKeys, 64 * (kTo - kFrom)>*>(
          tile.storage[kFrom]);
    }

    FOVEAL_DEVICE static constexpr bool begins_run(int panel) {
      return panel == 0 || (kFirst + 64 * panel) % kRun == 0;
    }
    FOVEAL_DEVICE static int row() { return ptx::lane() % 8; }
    FOVEAL_DEVICE static int piece() { return ptx::lane() / 8; }

    Scale scales_[kPanels][2] = {};
  };

  [[nodiscard]] FOVEAL_DEVICE Key pieces_of(const ForwardParams& params, const Rows& rows, const Work& work,
                                            const Place& key) const {
    const int head = this->key_head();
    return {key.template in<Narrow>(rows, work.sequence, head),
            key.template in<Scale>(params.k_scales, work.sequence, head),
            key.template in<Element>(params.tail, work.sequence, head)};
  }

  Half<typename Halves::Upper, Halves::kLower> upper_;
  Half<typename Halves::Lower, 0> lower_;
};

}  // namespace foveal::sm90::wide
