// The forward pass. A block owns a tile of queries and streams the keys and values that they see:
//
//   S = Q K^T      P = exp(S - m)      O = exp(m_before - m) * O + P V      and at the end O /= l
//
// softmax/online_softmax.cuh keeps the row max m and the row sum l. The main loop is pipelined in two ways.
// Within a warpgroup, the softmax of tile j begins while the tensor cores work on P V of tile j - 1. Between
// warpgroups, ping-pong puts the softmax of one under the products of another.
//
// With fp8 queries both products are in fp8, and softmax/fp8_softmax.cuh keeps m and l.
#pragma once

#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/forward_pipeline.cuh"
#include "kernels/scores/row_scales.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/softmax/epilogue.cuh"
#include "kernels/softmax/fp8_softmax.cuh"

namespace foveal::sm90 {

template <ForwardConfig Config>
struct Forward : ForwardPipeline<Config> {
  using Params = ForwardParams;
  using typename ForwardPipeline<Config>::Tiles;
  using typename ForwardPipeline<Config>::Barriers;
  using typename ForwardPipeline<Config>::Role;
  using typename ForwardPipeline<Config>::Value;

  static constexpr int kConsumers = Config::kTileQueries / kWarpgroupRows;

  struct Consumer : Role {
    using Role::params, Role::q, Role::kv, Role::bias;
    using Out = Accumulator<Config::kValueSize>;
    using Softmax = Either<Fp8<Value>, Fp8Softmax, OnlineSoftmax<Value, Config::kLargestScore>>;

    /// The channels of one product of P and V in fp8.
    static constexpr int kAtOnce = Config::kValueSize <= 128 ? 128 : 64;

    WarpCoords coords;
    StagedResult<Config> result;
    StagedChunks<Config> staged_chunks;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers), coords(coords), result(tiles, coords), staged_chunks(tiles) {
      if (coords.group() == kConsumers - 1) ping_pong_signal();
    }

    FOVEAL_DEVICE void compute(const Work& work) {
      const RowScales<Config> q_scales(
          params.q_scales, work.sequence,
          {work.sequence, work.head, work.first_row + coords.row(), params.attention.packed_heads});
      Softmax softmax =
          make_softmax(logit_unit<Config>(params.attention, work.sequence, work.head), q_scales);
      Out out{};
      const int own_steps = work.steps - skip_unseen_steps(work);
      ChunkSums chunks;
      if constexpr (Config::kSkipsCells || Fp8<Value>) {
        if (own_steps > 0) attend_in_turn(work, q_scales, softmax, out);
      } else if (own_steps > 0) {
        attend(work, own_steps, softmax, chunks, out);
      }
      finish_rows<Config>(params, work, work.first_row + coords.row(), final_sums<Config>(softmax, chunks),
                          out, [&](const auto& rows) { result.store(params, work, rows, out); });  // O /= l
    }

    FOVEAL_DEVICE void retire() {
      if (coords.group() == 0) ping_pong_wait();
      result.retire();
    }

   private:
    FOVEAL_DEVICE static Softmax make_softmax(LogitUnit unit, const RowScales<Config>& q_scales) {
      if constexpr (Fp8<Value>) {
        return {q_scales.unit_of(0, unit), q_scales.unit_of(1, unit)};
      } else {
        return Softmax(unit);
      }
    }

    FOVEAL_DEVICE void attend(const Work& work, int own_steps, Softmax& softmax, ChunkSums& chunks,
                              Out& out) {
      auto& [k, v, steps] = kv;
      // Steps whose scores are not yet begun.
      int steps_left = own_steps - 1;
      TileRules<Config, false> rules(params.attention, work.sequence, work.head,
                                     work.first_row + coords.row());
      const auto queries = take_queries();
      Accumulator<Config::kTileKeys> scores;
      const auto softmax_step = [&](bool first) {
        kv.k.release();
        if (!Config::kQueriesInRegisters && steps_left == 0) q.release();
        rules.make_logits(scores, bias.reader(coords));
        bias.release();
        first ? softmax.step(scores) : softmax.step_by_bits(scores, rules.may_hide_rows());
        rules.drop(scores);
      };
      Carry<Config::kValueSize> local_carry;
      LocalPieces<1> carried_sums;
      ChunkRoom<Config::kValueSize> local_chunks;
      auto& earlier_chunks = staged_chunks.or_else(local_chunks);
      auto& carry = result.room_for_carry(local_carry);

      // Prologue: the first tile has no product to overlap with.
      mma_async(scores, queries, rows_of(take(k)));  // S = Q K^T
      rules.prepare(steps[k.index()]);
      mma_wait(scores);
      // Releasing Q as soon as it was read would take a fence.
      if (Config::kQueriesInRegisters) q.release();
      softmax_step(true);  // P = exp(S - m)
      auto p = to_operand<Value>(scores);
      FOVEAL_NO_UNROLL
      while (steps_left > 0) {
        take(k);
        const Step step = steps[k.index()];
        if constexpr (Config::kPreparesEarly) rules.prepare(step);
        --steps_left;
        const bool new_chunk =
            Config::kChunks && Chunks(Config::kTileKeys).ends_with(step.first_row / Config::kTileKeys);
        if (new_chunk) chunks.close(softmax);
        ping_pong_wait();
        mma_async(scores, queries, rows_of(k.stage()));  // S = Q K^T
        add_values_async(out, p, take(v));               // O += P V, of the tile before
        ping_pong_signal();
        if constexpr (!Config::kPreparesEarly) rules.prepare(step);
        mma_wait<1>(scores);
        softmax_step(false);  // P = exp(S - m)
        fence_operand(scores);
        mma_wait(out);
        v.release();
        p = to_operand<Value>(scores);
        // One branch for two rare events, since a second costs 1% at small head sizes.
        const Progress<Config::kTileKeys, OnlineSoftmax<typename Config::Element>::kChunkKeys> progress{
            own_steps - 1, steps_left};
        if constexpr (Config::kChunks) {
          new_chunk ? chunks.put_away(earlier_chunks, out) : softmax.rescale(out);
        } else if (softmax.has_moved() || progress.may_end_chunk()) {
          softmax.rescale(out);  // O *= exp(m_before - m)
          softmax.carry_over(carry, carried_sums, out, progress);
        }
      }
      // Tiles come last to first, so only this one can begin with keys that are not in use.
      take(v);
      if constexpr (!Config::kGathers) clear_unused_keys(work, rules.first_column(), v.stage());
      add_values_async(out, p, v.stage());  // O += P V
      mma_wait(out);
      v.release();
      if constexpr (Config::kChunks) chunks.close(softmax), chunks.merge(earlier_chunks, out);
    }

    /// The same steps with no pipeline, for two cases. Where each warpgroup's queries have a list of their
    /// own, most steps are of use to only one. Loading K and V is then the limit, and a warpgroup that held V
    /// for a later step would stop the loads. And in fp8, each tile's P V needs the registers of its scores.
    FOVEAL_DEVICE void attend_in_turn(const Work& work, const RowScales<Config>& q_scales, Softmax& softmax,
                                      Out& out) {
      static_assert(!(Config::kPingPong && Config::kSkipsCells) && !Config::kSkipsSteps && !Config::kChunks);
      auto& [k, v, steps] = kv;
      TileRules<Config, false> rules(params.attention, work.sequence, work.head,
                                     work.first_row + coords.row());
      const auto queries = take_queries();
      Carry<Config::kValueSize> carry;
      LocalPieces<1> carried_sums;
      FOVEAL_NO_UNROLL
      for (int left = work.steps - 1; left >= 0; --left) {
        take(k);
        Step step = steps[k.index()];
        const bool frees_q = left == (Config::kQueriesInRegisters ? work.steps - 1 : 0);
        if (!keep_own_cells(work, step)) {
          k.release(), bias.skip();
          if (frees_q) q.release();
          v.skip();
        } else {
          Accumulator<Config::kTileKeys> scores;
          mma_async(scores, queries, rows_of(k.stage()));  // S = Q K^T
          rules.prepare(step);
          mma_wait(scores);
          k.release();
          if (frees_q) q.release();
          q_scales.apply(scores);
          rules.make_logits(scores, bias.reader(coords));
          bias.release();
          if constexpr (Fp8<Value>) {
            softmax.weigh_tile(scores, out);
            // The exponentials outlast the products, so here they are what the warpgroups take turns at.
            ping_pong_wait();
            fence_operand(scores);
            softmax.exponentiate(scores);  // P = exp(S - t)
            auto p = to_operand<Value>(scores);
            fence_operand(p);
            take(v);
            // After that wait, or ptxas would move the signal ahead of the exponentials.
            ping_pong_signal();
            add_fp8_values(softmax, out, p, v.stage());  // O += exp(t - m) * P V
          } else {
            softmax.step(scores);  // P = exp(S - m)
            softmax.rescale(out);  // O *= exp(m_before - m)
            rules.drop(scores);
            auto p = to_operand<Value>(scores);
            take(v);
            if constexpr (!Config::kGathers) clear_unused_keys(work, step.first_row, v.stage());
            add_values_async(out, p, v.stage());  // O += P V
            mma_wait(out);
          }
          v.release();
        }
        if constexpr (!Fp8<Value>) {
          softmax.carry_over(carry, carried_sums, out,
                             Progress<Config::kTileKeys, OnlineSoftmax<typename Config::Element>::kChunkKeys>{
                                 work.steps, left});
        }
      }
    }

    /// Drops the step's tests of other warpgroups' cells. Returns whether this one sees any of its own.
    FOVEAL_DEVICE bool keep_own_cells(const Work& work, Step& step) const {
      if constexpr (!Config::kSkipsCells) return true;
      static_assert(!Config::kSkipsCells || (!Config::kPacksHeads && !Config::kQueriesInRegisters));
      const int first_query = work.first_row + coords.group_row();
      const u32 cells =
          cells_of({first_query, first_query + 1}, {step.first_row, step.first_row + Config::kTileKeys});
      const int hidden = static_cast<int>(cells) * kHiddenCells;
      if (ptx::any_lane((step.tests & hidden) == hidden)) return false;
      step.tests &= ~(15 * kHiddenCells) | hidden;
      return true;
    }

    /// Where queries may be few, a warpgroup that has no rows lets all steps pass. On a diagonal, a tall
    /// tile's first steps are hidden from its upper warpgroups too. Returns how many have passed.
    FOVEAL_DEVICE int skip_unseen_steps(const Work& work) {
      if (!Config::kSkipsSteps && !Config::kSplits) return 0;
      const int first = work.first_row + coords.group_row();
      int unseen = 0;
      if constexpr (Config::kSkipsSteps) {
        unseen = TileWalk<Config>(params.attention, work).steps_before({first, first + kWarpgroupRows});
      } else if (first >= work.sequence.queries.length *
                              (Config::kPacksHeads ? int{params.attention.packed_heads} : 1)) {
        unseen = work.steps;
      }
      unseen = ptx::value_of_lane(unseen, 0);
      if (unseen > 0 && ptx::any_lane(unseen == work.steps)) q.skip();
      FOVEAL_NO_UNROLL
      for (int step = 1; step <= unseen; ++step) {
        kv.k.skip(), bias.skip();
        // In `attend`, an item has one ping-pong fewer than it has steps.
        if (Fp8<Value> || step < work.steps) ping_pong_wait(), ping_pong_signal();
        kv.v.skip();
      }
      return unseen;
    }

    template <class P, class Tile>
    FOVEAL_DEVICE static void add_values_async(Out& out, P& p, const Tile& v) {
      // A helping warpgroup leaves each thread only 128 registers at the launch.
      if constexpr ((Config::kQuantised || Config::kGathers) && Config::kValueSize > 192) {
        mma_accumulate_halves_async(out, p, columns_of(v));
      } else {
        mma_accumulate_async(out, p, columns_of(v));
      }
    }

    /// Takes the channels from kFirst on, as many at a time as the registers hold beside O. The parts share
    /// one `room`, or ptxas would give each its own.
    template <int kFirst = 0, class P, class Tile>
    FOVEAL_DEVICE static void add_fp8_values(Softmax& softmax, Out& out, P& p, const Tile& v,
                                             Accumulator<kAtOnce + kChannelsOfOnes> room = {}) {
      constexpr bool kIsLast = kFirst + kAtOnce >= Config::kValueSize;
      using Part = Accumulator<kIsLast ? Config::kValueSize - kFirst + kChannelsOfOnes : kAtOnce>;
      Part& part = *reinterpret_cast<Part*>(&room);
      fence_operand(p);
      mma_async(part, p, rows_of(v, kFirst));
      mma_wait(part);
      softmax.template add<kFirst>(out, part);
      fence_operand(out);
      if constexpr (!kIsLast) add_fp8_values<kFirst + kAtOnce>(softmax, out, p, v, room);
    }

    /// Waits for a tile of K or V. The tensor cores see what cp.async wrote only after a fence.
    template <class Tile, int kStages>
    FOVEAL_DEVICE static Tile& take(Ring<Tile, kStages>& ring) {
      Tile& tile = ring.wait();
      if constexpr (Config::kGathers && !Forward::kWidens) ptx::fence_async_proxy();
      return tile;
    }

    /// Queries in registers cut a product's reads of shared memory, and let the next ones load early.
    FOVEAL_DEVICE auto take_queries() {
      if constexpr (Config::kQueriesInRegisters) {
        return q.wait().read_rows(coords.warp_row());
      } else {
        q.wait();
        if constexpr (Config::kPacksHeads) ptx::fence_async_proxy();
        return rows_of(q.stage(), coords.group_row());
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
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, Forward>(params); }
};

}  // namespace foveal::sm90
