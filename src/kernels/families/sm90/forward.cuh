// The forward pass. A block owns a tile of queries and streams the keys and values that they see:
//
//   S = Q K^T      P = exp(S - m)      O = exp(m_before - m) * O + P V      and at the end O /= l
//
// softmax/online_softmax.cuh keeps the row max m and the row sum l. The main loop is pipelined in two ways.
// Within a warpgroup, the softmax of tile j begins while the tensor cores work on P V of tile j - 1. Between
// warpgroups, ping-pong puts the softmax of one under the products of another.
#pragma once

#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/kv_producer.cuh"
#include "kernels/families/sm90/staged_bias.cuh"
#include "kernels/families/sm90/staged_result.cuh"
#include "kernels/families/sm90/unused_keys.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/softmax/online_softmax.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal::sm90 {

template <ForwardConfig Config>
struct Forward {
  using Params = ForwardParams;
  using Element = typename Config::Element;
  using Result = typename Config::Result;

  static constexpr int kConsumers = Config::kTileQueries / kWarpgroupRows;
  static constexpr int kStages = Config::kStreamedStages;

  using QTile = SharedTile<Element, Config::kTileQueries, Config::kHeadSize>;
  using KTile = SharedTile<Element, Config::kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, Config::kTileKeys, Config::kValueSize>;

  struct Tiles : StagedBias<Config>::Tiles, StagedResult<Config>::Tiles {
    QTile q[Config::kOwnedStages];
    KTile k[kStages];
    VTile v[kStages];
  };

  struct Barriers {
    RingBarriers<Config::kOwnedStages> q;
    RingBarriers<kStages> k, v;
    typename StagedBias<Config>::Barriers bias;
    /// Travels with K.
    Step steps[kStages];

    FOVEAL_DEVICE void init(int warps) { q.init(warps), k.init(warps), v.init(warps), bias.init(warps); }
  };

  /// The rings, as the producer and each consumer warp see them.
  struct Role {
    const Params& params;
    Step* steps;
    Ring<QTile, Config::kOwnedStages> q;
    Ring<KTile, kStages> k;
    Ring<VTile, kStages> v;
    StagedBias<Config> bias;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params),
          steps(barriers.steps),
          q(tiles.q, barriers.q),
          k(tiles.k, barriers.k),
          v(tiles.v, barriers.v),
          bias(tiles, barriers.bias) {}
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::steps, Role::q, Role::k, Role::v, Role::bias;

    KvProducer<Config> keys{};
    typename KvProducer<Config>::Place previous{};

    /// K runs one tile ahead of V, as in the consumers.
    FOVEAL_DEVICE void load(const Work& work, Step step, int index) {
      const rules::Sequence& sequence = work.sequence;
      if (index == 0) keys.begin(params, work);
      const auto place = keys.find(params, work, step);
      keys.load_keys(k, params.k, place, steps, step);
      if (index == 0)
        load_tile(q, params.q, params.q.origin(sequence, sequence.queries, work.head), work.first_row);
      bias.load(params.bias, work, step);
      if (index > 0) keys.load_values(v, params.v, previous);
      if (index == work.steps - 1) keys.load_values(v, params.v, place);
      previous = place;
    }
  };

  struct Consumer : Role {
    using Role::params, Role::steps, Role::q, Role::k, Role::v, Role::bias;
    using Out = Accumulator<Config::kValueSize>;
    using Softmax = OnlineSoftmax<Element>;

    WarpCoords coords;
    StagedResult<Config> result;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers), coords(coords), result(tiles, coords) {
      if (coords.group() == kConsumers - 1) ping_pong_signal();
    }

    FOVEAL_DEVICE void compute(const Work& work) {
      const Attention& attention = params.attention;
      const float sink = attention.sinks.given() ? attention.sinks.at(0, work.head) : -ptx::infinity();
      Softmax softmax(logit_unit<Config>(attention));
      Out out{};
      const int own_steps = work.steps - skip_unseen_steps(work);
      if (own_steps > 0) attend(work, own_steps, softmax, out);
      softmax.normalise(out, sink, dropout_gain<Config>(attention));  // O /= l
      epilogue(work, softmax, out);
    }

    FOVEAL_DEVICE void retire() {
      if (coords.group() == 0) ping_pong_wait();
      result.retire();
    }

   private:
    FOVEAL_DEVICE void attend(const Work& work, int own_steps, Softmax& softmax, Out& out) {
      // Steps whose scores are not yet begun.
      int steps_left = own_steps - 1;
      TileRules<Config, false> rules(params.attention, work.sequence, work.head,
                                     work.first_row + coords.row());
      const auto queries = take_queries();
      Accumulator<Config::kTileKeys> scores;
      const auto softmax_step = [&](bool first) {
        k.release();
        if (!Config::kQueriesInRegisters && steps_left == 0) q.release();
        rules.make_logits(scores, bias.reader(coords));
        bias.release();
        first ? softmax.step(scores) : softmax.step_by_bits(scores, rules.is_partial());
        rules.drop(scores);
      };
      Carry<Config::kValueSize> local_carry;
      LocalPieces<1> carried_sums;
      auto& carry = result.room_for_carry(local_carry);

      // Prologue: the first tile has no product to overlap with.
      mma_async(scores, queries, rows_of(k.wait()));  // S = Q K^T
      rules.prepare(steps[k.index()]);
      mma_wait(scores);
      // Releasing Q as soon as it was read would take a fence.
      if (Config::kQueriesInRegisters) q.release();
      softmax_step(true);  // P = exp(S - m)
      auto p = to_operand<Element>(scores);
      FOVEAL_NO_UNROLL
      while (steps_left > 0) {
        k.wait();
        const Step step = steps[k.index()];
        // Random bits take long to draw, so they fill the wait for the ping-pong.
        if constexpr (Config::kDropout) rules.prepare(step);
        --steps_left;
        ping_pong_wait();
        mma_async(scores, queries, rows_of(k.stage()));      // S = Q K^T
        mma_accumulate_async(out, p, columns_of(v.wait()));  // O += P V, of the tile before
        ping_pong_signal();
        if constexpr (!Config::kDropout) rules.prepare(step);
        mma_wait<1>(scores);
        softmax_step(false);  // P = exp(S - m)
        fence_operand(scores);
        mma_wait(out);
        v.release();
        p = to_operand<Element>(scores);
        // One branch for two rare events, since a second costs 1% at small head sizes.
        const Progress<Config::kTileKeys, Softmax::kChunkKeys> progress{own_steps - 1, steps_left};
        if (softmax.has_moved() || progress.may_end_chunk()) {
          softmax.rescale(out);  // O *= exp(m_before - m)
          softmax.carry_over(carry, carried_sums, out, progress);
        }
      }
      // Tiles come last to first, so only this one can begin with keys that are not in use.
      clear_unused_keys(work, rules.first_column(), v.wait());
      mma_accumulate_async(out, p, columns_of(v.stage()));  // O += P V
      mma_wait(out);
      v.release();
    }

    /// On a diagonal, a tall tile's first steps are hidden from its upper warpgroups. Those let them pass,
    /// and so does a warpgroup that has no rows. Returns how many.
    FOVEAL_DEVICE int skip_unseen_steps(const Work& work) {
      if constexpr (!Config::kSkipsSteps) {
        return 0;
      } else {
        static_assert(Config::kBiasStages == 0);
        const int first = work.first_row + coords.group_row();
        const int unseen = ptx::value_of_lane(
            TileWalk<Config>(params.attention, work).steps_before({first, first + kWarpgroupRows}), 0);
        FOVEAL_NO_UNROLL
        for (int step = 1; step <= unseen; ++step) {
          k.skip();
          // As in `attend`, an item has one ping-pong fewer than it has steps, and releases Q once.
          if (step < work.steps) {
            ping_pong_wait(), ping_pong_signal();
          } else {
            q.skip();
          }
          v.skip();
        }
        return unseen;
      }
    }

    /// Queries in registers cut a product's reads of shared memory, and let the next ones load early.
    FOVEAL_DEVICE auto take_queries() {
      if constexpr (Config::kQueriesInRegisters) {
        return q.wait().read_rows(coords.warp_row());
      } else {
        return rows_of(q.wait(), coords.group_row());
      }
    }

    /// Ping-pong: the warpgroups start their products in a fixed order, each waiting for the one before it.
    FOVEAL_DEVICE void ping_pong_wait() const {
      if constexpr (Config::kPingPong) ptx::sync_threads(1 + coords.group(), 2 * ptx::kWarpgroupSize);
    }

    FOVEAL_DEVICE void ping_pong_signal() const {
      const int next = coords.group() + 1 == kConsumers ? 0 : coords.group() + 1;
      if constexpr (Config::kPingPong) ptx::arrive_threads(1 + next, 2 * ptx::kWarpgroupSize);
    }

    FOVEAL_DEVICE void epilogue(const Work& work, const Softmax& softmax, const Out& out) const {
      const rules::Sequence sequence = work.sequence;
      const int head = work.head;
      const int row = work.first_row + coords.row();
      result.store(params, sequence, head, work.first_row, out);
      store_residuals<Result>(params.residual, sequence, head, row, out);
      softmax.store(params.lse, params.stats, sequence, head, row);
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, Forward>(params); }
};

}  // namespace foveal::sm90
