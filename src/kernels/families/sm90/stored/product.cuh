// dQ = dS K, from the dS that the dK/dV kernel has stored for one Portion. A block owns a tile of queries,
// and streams those strips of the portion's keys that they see.
//
// If a head has several portions, fp32 sums go from each to the next. Every sum has a fixed order.
#pragma once

#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/stored/writer.cuh"
#include "kernels/families/sm90/unused_keys.cuh"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal::sm90::stored {

template <ProductConfig Config>
struct Product {
  using Params = ProductParams;
  using Element = typename Config::Element;
  using GradQ = Accumulator<Config::kHeadSize>;
  using Sums = Vector<float, 4>;

  static constexpr int kConsumers = Config::kTileQueries / kWarpgroupRows;
  static constexpr int kPanels = Config::kTileQueries / kPanelQueries;
  static constexpr Tile kStored{Config::kStoredKeys, Config::kStoredQueries};
  static constexpr int kStrips = kStored.strips();
  static_assert(Config::kTileKeys == kPanelKeys);

  struct Stage {
    SharedTile<Element, kPanelKeys, Config::kHeadSize> k;
    unsigned char grad_s[kPanels][kPanelBytes];
  };

  struct Tiles {
    Stage stages[Config::kStages];
  };

  using Barriers = RingBarriers<Config::kStages>;

  struct Role {
    const Params& params;
    const Layout& layout = params.stored;
    Ring<Stage, Config::kStages> ring;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params), ring(tiles.stages, barriers) {}

    /// An item's steps, as numbers among the portion's strips.
    [[nodiscard]] FOVEAL_DEVICE Interval strips_of(const Work& work) const {
      const rules::BandMask band(params.attention.mask.band, work.sequence);
      const Interval seen =
          band.key_tiles({work.first_row, work.first_row + Config::kTileQueries}, kPanelKeys).tiles;
      return {strips_before(seen.begin), strips_before(seen.end)};
    }

    [[nodiscard]] FOVEAL_DEVICE int first_key_of(int strip) const {
      return (layout.portion.tile(strip / kStrips) * kStrips + strip % kStrips) * kPanelKeys;
    }

   private:
    [[nodiscard]] FOVEAL_DEVICE int strips_before(int strip_of_sequence) const {
      const int tile = strip_of_sequence / kStrips;
      const int before = layout.portion.tiles_before(tile);
      return before * kStrips + (layout.portion.tile(before) == tile ? strip_of_sequence % kStrips : 0);
    }
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::layout, Role::ring;

    FOVEAL_DEVICE void load(const Work& work) {
      const Attention& attention = params.attention;
      const rules::BandMask band(attention.mask.band, work.sequence);
      const TileOrigin keys =
          params.k.origin(work.sequence, loaded_keys(work), work.head / attention.group_size);
      const int of_head = head_in_portion(params, work, work.head) * layout.head_panels(kStrips);
      const int first_panel = work.first_row / kPanelQueries;
      const Interval strips = this->strips_of(work);
      FOVEAL_NO_UNROLL
      for (int strip = strips.begin; strip < strips.end; ++strip) {
        const Interval stored = kStored.panels(band, layout.portion.tile(strip / kStrips));
        const int origin =
            of_head + layout.origin(strip / kStrips, stored, kStrips) + strip % kStrips * layout.row_panels;
        Stage& stage = ring.claim();
        ring.publish_copies(sizeof(Stage), [&](ptx::Mbarrier& barrier) {
          copy_tile(stage.k, params.k, keys, this->first_key_of(strip), barrier);
          const u32 room = ptx::shared_address(stage.grad_s);
          if (stored.begin <= first_panel && first_panel + kPanels <= stored.end)
            return ptx::load_bytes_once(room, layout.panel(origin + first_panel), sizeof(stage.grad_s),
                                        barrier);
          // At the band's edge, some of these queries had no step.
          FOVEAL_NO_UNROLL
          for (int i = 0; i < kPanels; ++i) {
            const void* from =
                stored.contains(first_panel + i) ? layout.panel(origin + first_panel + i) : params.zeros;
            ptx::load_bytes(room + i * kPanelBytes, from, kPanelBytes, barrier);
          }
        });
      }
    }
  };

  struct Consumer : Role {
    using Role::params, Role::layout, Role::ring;

    WarpCoords coords;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers), coords(coords) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      const Interval strips = this->strips_of(work);
      const int steps = ptx::value_of_lane(strips.size(), 0);
      // Only the first strip can begin with keys that are not in use.
      if (steps > 0) clear_unused_keys(work, this->first_key_of(strips.begin), ring.wait().k);
      GradQ grad_q{};
      Carry<Config::kHeadSize> carry;
      FOVEAL_NO_UNROLL
      for (int left = steps - 1; left >= 0; --left) {
        const Stage& stage = ring.wait();
        SharedOperand<Element, kPanelKeys, true, kPanelBytes, kPanelQueries * sizeof(Element)> grad_s{
            ptx::shared_address(stage.grad_s[coords.group_row() / kPanelQueries])};
        mma_accumulate_async(grad_q, grad_s, columns_of(stage.k));  // dQ += dS K
        mma_wait(grad_q);
        ring.release();
        carry_over(carry, grad_q, Progress<kPanelKeys>{steps, left});
      }
      finish(work, grad_q);
    }

    FOVEAL_DEVICE void retire() const {}

   private:
    FOVEAL_DEVICE void finish(const Work& work, GradQ& grad_q) const {
      const Portion& portion = layout.portion;
      if (portion.first_tile > 0) {
        for_each_sum(work, grad_q, [](float* own, const Sums& earlier) {
          const Sums sums = earlier;
          FOVEAL_UNROLL
          for (int i = 0; i < 4; ++i) own[i] += sums.values[i];
        });
      }
      if (portion.first_tile + 1 < portion.tile_stride) {
        return for_each_sum(work, grad_q,
                            [](const float* own, Sums& sums) { sums = {{own[0], own[1], own[2], own[3]}}; });
      }
      grad_q.scale(params.attention.score.scale);
      const auto place = [&](int half) {
        return RowPlace{work.first_row + query_at(coords.row() + 8 * half), work.head};
      };
      QueryRows<true>(work.sequence, place(0), place(1))
          .store<typename Config::Result>(params.grad_q, grad_q);
    }

    /// Calls visit(four registers, their sums between portions). Those are kept in register order.
    template <class Visit>
    FOVEAL_DEVICE void for_each_sum(const Work& work, GradQ& grad_q, Visit visit) const {
      constexpr int kPieces = Config::kHeadSize / 8;
      const i64 tile = i64{head_in_portion(params, work, work.head)} * params.schedule.tiles +
                       work.first_row / Config::kTileQueries;
      Sums* const own = static_cast<Sums*>(params.sums) +
                        (tile * kConsumers * kWarpsInGroup + coords.warp) * kPieces * ptx::kWarpSize +
                        ptx::lane();
      FOVEAL_UNROLL
      for (int piece = 0; piece < kPieces; ++piece)
        visit(grad_q.group(8 * piece), own[i64{piece} * ptx::kWarpSize]);
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, Product>(params); }
};

}  // namespace foveal::sm90::stored
