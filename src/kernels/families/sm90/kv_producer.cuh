// Loads the forward's tiles of K and V, from one run of rows or from the pages of a pool.
#pragma once

#include "kernels/families/sm90/unused_keys.cuh"

namespace foveal::sm90 {

/// `find` says where a step's keys lie, and `load_keys` and `load_values` fill a ring's next stage from
/// there.
template <class Config, bool kPaged = Config::kPaged>
class KvProducer {
 public:
  using Place = int;

  FOVEAL_DEVICE void begin(const ForwardParams& params, const Work& work) {
    const int key_head = work.head / params.attention.group_size;
    k_origin_ = params.k.origin(work.sequence, loaded_keys(work), key_head);
    v_origin_ = params.v.origin(work.sequence, loaded_keys(work), key_head);
  }

  FOVEAL_DEVICE static Place find(const ForwardParams& /*params*/, const Work& /*work*/, const Step& step) {
    return step.first_row;
  }

  template <class Keys>
  FOVEAL_DEVICE void load_keys(Keys& ring, const TileSource& source, Place /*place*/, Step* steps,
                               Step step) const {
    load_step(ring, steps, step, source, k_origin_);
  }

  template <class Values>
  FOVEAL_DEVICE void load_values(Values& ring, const TileSource& source, Place place) const {
    load_tile(ring, source, v_origin_, place);
  }

 private:
  TileOrigin k_origin_{};
  TileOrigin v_origin_{};
};

/// A tile is made up of boxes of Config::kBoxKeys rows, each within one page. Lane i looks up the tile's
/// keys from 8i on.
template <class Config>
class KvProducer<Config, true> {
 public:
  struct Place {
    int page;
    /// The rows in use, from this lane's keys to the end of their page. TMA zeroes the rest.
    rules::Span rows;
  };

  FOVEAL_DEVICE void begin(const ForwardParams& params, const Work& work) {
    key_head_ = work.head / params.attention.group_size;
  }

  /// Keys for which the table names no page arrive as zeros. If they are in use, a later kernel spoils the
  /// sequence's results.
  FOVEAL_DEVICE static Place find(const ForwardParams& params, const Work& work, const Step& step) {
    const rules::PageTable& pages = params.attention.pages;
    const int offset = ptx::lane() * 8;
    const int remaining = work.keys_in_use.end - (step.first_row + offset);
    const bool in_use = offset < Config::kTileKeys && remaining > 0;
    const rules::PagedRow row =
        in_use ? pages.locate(work.sequence.batch, step.first_row + offset) : rules::PagedRow{};
    return row.exists() ? Place{row.page, {row.row, lesser(remaining, pages.page_size - row.row)}} : Place{};
  }

  template <class Keys>
  FOVEAL_DEVICE void load_keys(Keys& ring, const TileSource& source, Place place, Step* steps,
                               Step step) const {
    const TileOrigin origin = source.origin({.outer = place.page}, place.rows, key_head_);
    auto& tile = ring.claim();
    if (ptx::elect_one()) steps[ring.index()] = step;
    copy_boxes(tile, source, origin, ring.expect_copies(sizeof(tile)));
  }

  template <class Values>
  FOVEAL_DEVICE void load_values(Values& ring, const TileSource& source, Place place) const {
    const TileOrigin origin = source.origin({.outer = place.page}, place.rows, key_head_);
    auto& tile = ring.claim();
    copy_boxes(tile, source, origin, ring.expect_copies(sizeof(tile)));
  }

 private:
  template <class Tile>
  FOVEAL_DEVICE static void copy_boxes(Tile& tile, const TileSource& source, TileOrigin own,
                                       ptx::Mbarrier& barrier) {
    // More copies at once would overflow the uniform registers.
#pragma unroll 4
    for (int key = 0; key < Config::kTileKeys; key += Config::kBoxKeys) {
      const int lane = key / 8;
      const TileOrigin origin{ptx::value_of_lane(own.row, lane), ptx::value_of_lane(own.fine, lane),
                              ptx::value_of_lane(own.coarse, lane)};
      if (ptx::elect_one()) copy_box(tile, key, source, origin, barrier);
    }
  }

  int key_head_ = 0;
};

}  // namespace foveal::sm90
