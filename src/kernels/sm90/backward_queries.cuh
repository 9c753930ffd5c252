// dQ from a block that owns a tile of queries and streams the keys and values that they see. It repeats two of
// the products that dK needs, but it sums in registers and in a fixed order, with no fp32 buffer.
#pragma once

#include "kernels/probabilities.cuh"
#include "kernels/sm90/persistent.cuh"
#include "kernels/tile_rules.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::sm90 {

template <class Config>
struct BackwardQueries {
  using Params = BackwardParams;
  using Element = typename Config::Element;

  static constexpr int kConsumers = Config::kTileQueries / kWarpgroupRows;
  static constexpr int kTileKeys = Config::kTileKeys;

  using KTile = SharedTile<Element, kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, kTileKeys, Config::kValueSize>;

  struct Owned {
    SharedTile<Element, Config::kTileQueries, Config::kHeadSize> q;
    SharedTile<Element, Config::kTileQueries, Config::kValueSize> grad_out;
  };

  struct Tiles {
    Owned owned[Config::kOwnedStages];
    KTile k[Config::kStreamedStages];
    VTile v[Config::kStreamedStages];
  };

  struct Barriers {
    RingBarriers<Config::kOwnedStages> owned;
    RingBarriers<Config::kStreamedStages> k, v;

    FOVEAL_DEVICE void init(int warps) { owned.init(warps), k.init(warps), v.init(warps); }
  };

  /// What the loader and the consumers must agree on.
  struct Role {
    const Params& params;
    Ring<Owned, Config::kOwnedStages> owned;
    Ring<KTile, Config::kStreamedStages> k;
    Ring<VTile, Config::kStreamedStages> v;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params), owned(tiles.owned, barriers.owned), k(tiles.k, barriers.k), v(tiles.v, barriers.v) {}

    [[nodiscard]] FOVEAL_DEVICE auto key_tiles(const Work& work) const {
      const typename Config::Mask mask(params.attention.band, work.sequence);
      return mask.key_tiles({work.first_row, work.first_row + Config::kTileQueries}, kTileKeys);
    }
  };

  struct Loader : Role {
    using Role::Role, Role::params, Role::owned, Role::k, Role::v;

    FOVEAL_DEVICE void load(const Work& work, NextItemRequest next) {
      const auto tiles = Role::key_tiles(work);
      if (tiles.steps() == 0) return next.send();
      const rules::Sequence& sequence = work.sequence;
      if constexpr (Config::kPrefetch) {
        prefetch_tile<decltype(Owned::q)>(params.q, params.q.origin(sequence, sequence.queries, work.head), work.first_row);
        prefetch_tile<decltype(Owned::grad_out)>(params.grad_out, params.grad_out.origin(sequence, sequence.queries, work.head), work.first_row);
      }
      const int key_head = work.head / params.attention.group_size;
#pragma unroll 1
      for (int step = 0; step < tiles.steps(); ++step) {
        next.send_near_end(step, tiles.steps());
        load_tile(k, params.k, params.k.origin(sequence, sequence.keys, key_head), tiles.tile(step) * kTileKeys);
        load_tile(v, params.v, params.v.origin(sequence, sequence.keys, key_head), tiles.tile(step) * kTileKeys);
        // The previous item frees a stage of keys before it frees its queries.
        if (step == 0) load_queries(work);
      }
    }

   private:
    FOVEAL_DEVICE void load_queries(const Work& work) {
      const rules::Sequence& sequence = work.sequence;
      ptx::Mbarrier& filled = owned.claim();
      filled.arrive_expecting(sizeof(Owned));
      copy_tile(owned.stage().q, params.q, params.q.origin(sequence, sequence.queries, work.head), work.first_row, filled);
      copy_tile(owned.stage().grad_out, params.grad_out, params.grad_out.origin(sequence, sequence.queries, work.head),
                work.first_row, filled);
      owned.advance();
    }
  };

  struct Consumer : Role {
    using Role::params, Role::owned, Role::k, Role::v;
    using GradQ = Accumulator<Config::kHeadSize>;

    Seat seat;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, Seat seat)
        : Role(params, tiles, barriers), seat(seat) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      GradQ grad_q{};
      accumulate(work, grad_q);
      grad_q.scale(params.attention.score.scale);
      store_rows<typename Config::Result>(params.grad_q, work.sequence, work.sequence.queries, work.head,
                                          work.first_row + seat.row(), grad_q);
    }

    FOVEAL_DEVICE void retire() const {}

   private:
    FOVEAL_DEVICE void accumulate(const Work& work, GradQ& grad_q) {
      const auto tiles = Role::key_tiles(work);
      if (tiles.steps() == 0) return;
      const int row = work.first_row + seat.row();
      const TileRules<Config> rules(params.attention, work.sequence, work.head);
      const RowTerms<Config::kTermsQueries> terms(params.attention, params.workspace, work.sequence, work.head, row);
      const Owned& mine = owned.wait();
#pragma unroll 1
      for (int step = 0; step < tiles.steps(); ++step) {
        Accumulator<kTileKeys> scores;
        Accumulator<kTileKeys> grad_scores;
        start_product(scores, rows_of(mine.q, seat.group_row()), rows_of(k.wait()));
        start_product(grad_scores, rows_of(mine.grad_out, seat.group_row()), rows_of(v.wait()));

        finish<1>(scores);
        const auto dots = scores;
        const TilePlace<false> place{row, tiles.tile(step) * kTileKeys};
        rules.make_logits(scores, place, tiles.partial(step));
        make_probabilities(scores, rules.unit(), terms);
        pin(scores);

        finish(grad_scores);
        v.release();
        if (step == tiles.steps() - 1) owned.release();
        rules.differentiate(grad_scores, scores, dots, place, [&](int half, int slot) { return terms.mean(half, slot); });
        auto narrow_grad_scores = to_operand<Element>(grad_scores);
        start_adding_product(grad_q, narrow_grad_scores, columns_of(k.stage()));
        finish(grad_q);
        k.release();
      }
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<BackwardQueries>(params); }
};

}  // namespace foveal::sm90
