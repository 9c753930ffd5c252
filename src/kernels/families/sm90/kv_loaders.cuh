// Three ways to fill a ring's next stage with a step's tile of K or V.
//
// In each, `find` says where the step's keys lie, and `load` takes them from there. Config::kProducerWarps
// warps share the work, and this one is number `share`. `load` calls claimed() once it has the stage, and
// fills it from `first_channel` on.
#pragma once

#include "kernels/families/sm90/unused_keys.cuh"
#include "kernels/scores/key_place.cuh"
#include "kernels/tiles/gather.cuh"

namespace foveal::sm90 {

/// Keys that follow one another are one box for TMA.
template <class Config>
class RunLoader {
 public:
  using Place = int;

  FOVEAL_DEVICE void begin(const TileSource& source, const Work& work, int key_head) {
    origin_ = source.origin(work.sequence, loaded_keys(work), key_head);
  }

  FOVEAL_DEVICE static Place find(const Attention& /*attention*/, const Work& /*work*/, int first_key,
                                  int /*share*/) {
    return first_key;
  }

  template <class Tile, int kStages, class Claimed>
  FOVEAL_DEVICE void load(Ring<Tile, kStages>& ring, const TileSource& source, const Rows& /*rows*/,
                          const Work& /*work*/, Place place, int /*share*/, Claimed claimed,
                          int first_channel = 0) const {
    Tile& tile = ring.claim();
    claimed();
    ring.publish_copies(sizeof(Tile), [&](ptx::Mbarrier& barrier) {
      copy_tile(tile, source, origin_, place, barrier, first_channel);
    });
  }

 private:
  TileOrigin origin_{};
};

/// Boxes of Config::kBoxKeys rows, each within one page. Lane i looks up this warp's box i. Rows past the
/// keys in use arrive as zeros. So do those with no page; a later kernel then spoils the sequence's results.
template <class Config>
class PageLoader {
 public:
  struct Place {
    int page;
    rules::Span rows;
  };

  FOVEAL_DEVICE void begin(const TileSource& /*source*/, const Work& /*work*/, int key_head) {
    key_head_ = key_head;
  }

  FOVEAL_DEVICE static Place find(const Attention& attention, const Work& work, int first_key, int share) {
    const int key = first_key + (share * kBoxes + ptx::lane()) * Config::kBoxKeys;
    const int remaining = work.keys_in_use.end - key;
    const rules::PagedRow place =
        KeyPlace<true>(attention, work.sequence, key, ptx::lane() < kBoxes && remaining > 0).paged();
    return {greater(place.page, 0), {place.row, place.exists() ? lesser(remaining, Config::kBoxKeys) : 0}};
  }

  template <class Tile, int kStages, class Claimed>
  FOVEAL_DEVICE void load(Ring<Tile, kStages>& ring, const TileSource& source, const Rows& /*rows*/,
                          const Work& /*work*/, Place place, int share, Claimed claimed,
                          int first_channel = 0) const {
    const TileOrigin own = source.origin({.outer = place.page}, place.rows, key_head_);
    Tile& tile = ring.claim();
    claimed();
    ptx::Mbarrier& barrier = ring.expect_copies(sizeof(Tile) / Config::kProducerWarps);
    // More copies at once would overflow the uniform registers.
#pragma unroll 2
    for (int box = 0; box < kBoxes; ++box) {
      const TileOrigin origin{ptx::value_of_lane(own.row, box), ptx::value_of_lane(own.fine, box),
                              ptx::value_of_lane(own.coarse, box)};
      if (ptx::elect_one())
        copy_box(tile, (share * kBoxes + box) * Config::kBoxKeys, source, origin, barrier, first_channel);
    }
  }

 private:
  static constexpr int kBoxes = Config::kTileKeys / Config::kBoxKeys / Config::kProducerWarps;

  int key_head_ = 0;
};

/// Row by row with cp.async, for small pages and for layouts that TMA cannot read. Each lane looks up a key.
template <class Config>
class RowLoader {
  static constexpr int kWarpKeys = Config::kTileKeys / Config::kProducerWarps;
  static constexpr int kRounds = ceil_div(kWarpKeys, ptx::kWarpSize);
  static_assert(kWarpKeys % 4 == 0);

 public:
  struct Place {
    KeyPlace<Config::kPaged> keys[kRounds];
  };

  FOVEAL_DEVICE void begin(const TileSource& /*source*/, const Work& /*work*/, int key_head) {
    key_head_ = key_head;
  }

  FOVEAL_DEVICE static Place find(const Attention& attention, const Work& work, int first_key, int share) {
    Place place;
    FOVEAL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int own = round * ptx::kWarpSize + ptx::lane();
      const int key = first_key + share * kWarpKeys + own;
      place.keys[round] = {attention, work.sequence, key, own < kWarpKeys && work.keys_in_use.contains(key)};
    }
    return place;
  }

  template <class Tile, int kStages, class Claimed>
  FOVEAL_DEVICE void load(Ring<Tile, kStages>& ring, const TileSource& /*source*/, const Rows& tensor,
                          const Work& work, const Place& place, int share, Claimed claimed,
                          int first_channel = 0) const {
    const Rows rows =
        first_channel == 0 ? tensor : tensor.from_channel<typename Config::Cached>(first_channel);
    const auto row = [&](int round) {
      return place.keys[round].template in<typename Config::Cached>(rows, work.sequence, key_head_);
    };
    const auto* first = row(0);
    Tile& tile = ring.claim();
    claimed();
    gather_rows<lesser(kWarpKeys, ptx::kWarpSize), Config::kPieceBytes, ptx::Reuse::likely>(
        tile, share * kWarpKeys, first, rows.width);
    if constexpr (kRounds > 1) {
      gather_rows<kWarpKeys - ptx::kWarpSize, Config::kPieceBytes, ptx::Reuse::likely>(
          tile, share * kWarpKeys + ptx::kWarpSize, row(1), rows.width);
    }
    ring.publish_gathered();
  }

 protected:
  [[nodiscard]] FOVEAL_DEVICE int key_head() const { return key_head_; }

 private:
  static_assert(kRounds <= 2);

  int key_head_ = 0;
};

template <class Config>
using KvLoader = Either<Config::kGathers, RowLoader<Config>,
                        Either<Config::kPaged, PageLoader<Config>, RunLoader<Config>>>;

}  // namespace foveal::sm90
