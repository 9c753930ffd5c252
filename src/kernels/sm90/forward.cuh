// The forward pass. A block owns a tile of queries and streams the keys and values that they see.
#pragma once

#include "kernels/online_softmax.cuh"
#include "kernels/sm90/persistent.cuh"
#include "kernels/tile_rules.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::sm90 {

template <class Config>
struct Forward {
  using Params = ForwardParams;
  using Element = typename Config::Element;

  static constexpr int kConsumers = Config::kTileQueries / kWarpgroupRows;
  static constexpr int kTileKeys = Config::kTileKeys;

  using QTile = SharedTile<Element, Config::kTileQueries, Config::kHeadSize>;
  using KTile = SharedTile<Element, kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, kTileKeys, Config::kValueSize>;

  struct Tiles {
    QTile q[Config::kOwnedStages];
    KTile k[Config::kStreamedStages];
    VTile v[Config::kStreamedStages];
  };

  struct Barriers {
    RingBarriers<Config::kOwnedStages> q;
    RingBarriers<Config::kStreamedStages> k, v;

    FOVEAL_DEVICE void init(int warps) { q.init(warps), k.init(warps), v.init(warps); }
  };

  /// What the loader and the consumers must agree on.
  struct Role {
    const Params& params;
    Ring<QTile, Config::kOwnedStages> q;
    Ring<KTile, Config::kStreamedStages> k;
    Ring<VTile, Config::kStreamedStages> v;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params), q(tiles.q, barriers.q), k(tiles.k, barriers.k), v(tiles.v, barriers.v) {}

    /// These are visited last to first. Near keys tend to score highest, so the softmax settles early.
    [[nodiscard]] FOVEAL_DEVICE auto key_tiles(const Work& work) const {
      const typename Config::Mask mask(params.attention.band, work.sequence);
      return mask.key_tiles({work.first_row, work.first_row + Config::kTileQueries}, kTileKeys);
    }
  };

  struct Loader : Role {
    using Role::Role, Role::params, Role::q, Role::k, Role::v;

    FOVEAL_DEVICE void load(const Work& work, NextItemRequest next) {
      const auto tiles = Role::key_tiles(work);
      const int steps = tiles.steps();
      if (steps == 0) return next.send();
      const rules::Sequence& sequence = work.sequence;
      const int key_head = work.head / params.attention.group_size;
      const TileOrigin k_origin = params.k.origin(sequence, sequence.keys, key_head);
      const TileOrigin q_origin = params.q.origin(sequence, sequence.queries, work.head);
      if constexpr (Config::kPrefetch) prefetch_tile<QTile>(params.q, q_origin, work.first_row);
      load_tile(k, params.k, k_origin, tiles.tile(steps - 1) * kTileKeys);
      load_tile(q, params.q, q_origin, work.first_row);
      const TileOrigin v_origin = params.v.origin(sequence, sequence.keys, key_head);
#pragma unroll 1
      for (int step = steps - 1; step >= 0; --step) {
        next.send_near_end(steps - 1 - step, steps);
        // K runs one tile ahead of V, as in the consumers.
        if (step > 0) load_tile(k, params.k, k_origin, tiles.tile(step - 1) * kTileKeys);
        load_tile(v, params.v, v_origin, tiles.tile(step) * kTileKeys);
      }
    }
  };

  struct Consumer : Role {
    using Role::params, Role::q, Role::k, Role::v;
    using Out = Accumulator<Config::kValueSize>;

    Seat seat;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, Seat seat)
        : Role(params, tiles, barriers), seat(seat) {
      if (seat.group() == kConsumers - 1) pass_turn();
    }

    FOVEAL_DEVICE void compute(const Work& work) {
      const TileRules<Config> rules(params.attention, work.sequence, work.head);
      OnlineSoftmax softmax(rules.unit());
      Out out{};
      attend(work, rules, softmax, out);
      softmax.normalise(out, rules.dropout_gain());
      store(work, softmax, out);
    }

    FOVEAL_DEVICE void retire() {
      if (seat.group() == 0) wait_turn();
    }

   private:
    /// The softmax of one key tile runs while the tensor cores multiply the previous tile's weights by V.
    FOVEAL_DEVICE void attend(const Work& work, const TileRules<Config>& rules, OnlineSoftmax& softmax, Out& out) {
      const auto tiles = Role::key_tiles(work);
      int step = tiles.steps() - 1;
      if (step < 0) return;
      const int row = work.first_row + seat.row();
      const auto queries = take_queries();
      Accumulator<kTileKeys> scores;
      const auto weigh = [&] {
        k.release();
        if (!Config::kQueriesInRegisters && step == 0) q.release();
        const TilePlace<false> place{row, tiles.tile(step) * kTileKeys};
        rules.make_logits(scores, place, tiles.partial(step));
        softmax.weigh(scores);
        rules.drop(scores, place);
      };

      start_product(scores, queries, rows_of(k.wait()));
      finish(scores);
      weigh();
      auto weights = to_operand<Element>(scores);
#pragma unroll 1
      while (--step >= 0) {
        k.wait();
        wait_turn();
        start_product(scores, queries, rows_of(k.stage()));
        start_adding_product(out, weights, columns_of(v.wait()));
        pass_turn();
        finish<1>(scores);
        weigh();
        pin(scores);
        finish(out);
        v.release();
        weights = to_operand<Element>(scores);
        softmax.rescale(out);
      }
      start_adding_product(out, weights, columns_of(v.wait()));
      finish(out);
      v.release();
    }

    /// Queries in registers halve a product's reads of shared memory, and let the next ones load early.
    FOVEAL_DEVICE auto take_queries() {
      if constexpr (Config::kQueriesInRegisters) {
        const auto queries = q.wait().read_rows(seat.warp_row());
        ptx::fence_async_proxy();
        q.release();
        return queries;
      } else {
        return rows_of(q.wait(), seat.group_row());
      }
    }

    /// Warpgroups take turns to start their products, which puts one's softmax under another's products.
    FOVEAL_DEVICE void wait_turn() const {
      if constexpr (Config::kTakeTurns) ptx::sync_threads(1 + seat.group(), 2 * ptx::kWarpgroupSize);
    }

    FOVEAL_DEVICE void pass_turn() const {
      const int next = seat.group() + 1 == kConsumers ? 0 : seat.group() + 1;
      if constexpr (Config::kTakeTurns) ptx::arrive_threads(1 + next, 2 * ptx::kWarpgroupSize);
    }

    FOVEAL_DEVICE void store(const Work& work, const OnlineSoftmax& softmax, const Out& out) const {
      const rules::Sequence sequence = work.sequence;
      const int head = work.head;
      const int row = work.first_row + seat.row();
      store_rows<typename Config::Result>(params.out, sequence, sequence.queries, head, row, out);

      // Every lane of a quad knows both rows' terms, so lanes 0 and 1 store a row each.
      const int half = lane_in_quad();
      if (half >= 2 || row + 8 * half >= sequence.queries.length) return;
      const int tensor_row = sequence.queries.start + row + 8 * half;
      const float reference = half == 0 ? softmax.reference(0) : softmax.reference(1);
      const float log_sum = half == 0 ? softmax.log_sum(0) : softmax.log_sum(1);
      if (params.lse.data != nullptr) *params.lse.template row<float>(sequence, head, tensor_row) = reference + log_sum;
      if (params.stats.data != nullptr) {
        float* stats = params.stats.template row<float>(sequence, head, tensor_row);
        stats[0] = reference;
        stats[params.stats.strides.channel] = log_sum;
      }
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Forward>(params); }
};

}  // namespace foveal::sm90
