// The forward pass. A block owns a tile of queries and streams the keys and values that they see:
//
//   S = Q K^T      P = exp(S - m)      O = exp(m_before - m) * O + P V      and at the end O /= l
//
// softmax/online_softmax.cuh keeps the row max m and the row sum l. The main loop is pipelined in two ways.
// Within a warpgroup, the softmax of tile j begins while the tensor cores work on P V of tile j - 1. Between
// warpgroups, ping-pong puts the softmax of one under the products of another.
//
// With fp8 queries both products are in fp8, and softmax/fp8_softmax.cuh keeps m and l. value_products.cuh
// has the two forms of P V.
#pragma once

#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/forward_pipeline.cuh"
#include "kernels/families/sm90/value_products.cuh"
#include "kernels/scores/row_scales.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/softmax/epilogue.cuh"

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
    using Softmax =
        Either<Fp8<Value>, Fp8Softmax<Config::kLargestScore>, OnlineSoftmax<Value, Config::kLargestScore>>;
    using Values = Either<Fp8<Value>, ValuesInParts<Config>, WholeValues<Config>>;
    using Scores = Accumulator<Config::kTileKeys>;
    using Rules = TileRules<Config, false>;
    using ItemProgress = Progress<Config::kTileKeys, OnlineSoftmax<typename Config::Element>::kChunkKeys>;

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
      if constexpr (Config::kInTurn) {
        if (own_steps > 0) attend_in_turn(work, own_steps, q_scales, softmax, out);
      } else if (own_steps > 0) {
        attend(work, own_steps, q_scales, softmax, chunks, out);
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

    FOVEAL_DEVICE void attend(const Work& work, int own_steps, const RowScales<Config>& q_scales,
                              Softmax& softmax, ChunkSums& chunks, Out& out) {
      auto& [k, v, steps] = kv;
      // Steps whose scores are not yet begun.
      int steps_left = own_steps - 1;
      Rules rules(params.attention, work.sequence, work.head, work.first_row + coords.row());
      const auto queries = take_queries();
      Scores scores;
      const auto release_factors = [&] {
        kv.k.release();
        if (!Config::kQueriesInRegisters && steps_left == 0) q.release();
      };
      Carry<Config::kValueSize> local_carry;
      LocalPieces<1> carried_sums;
      ChunkRoom<Config::kValueSize> local_chunks;
      auto& earlier_chunks = staged_chunks.or_else(local_chunks);
      auto&& carry = result.room_for_carry(local_carry);

      // Prologue: the first tile has no product to overlap with.
      mma_async(scores, queries, rows_of(take(k)));  // S = Q K^T
      rules.prepare(steps[k.index()]);
      mma_wait(scores);
      // Releasing Q as soon as it was read would take a fence.
      if (Config::kQueriesInRegisters) q.release();
      release_factors();
      softmax_step<false>(rules, q_scales, softmax, scores, out);  // P = exp(S - m)
      auto p = weights(softmax, scores);
      FOVEAL_NO_UNROLL
      while (steps_left > 0) {
        take(k);
        const Step step = steps[k.index()];
        if constexpr (Config::kPreparesEarly) rules.prepare(step);
        --steps_left;
        const bool new_chunk =
            Config::kChunks && Chunks(Config::kTileKeys).ends_with(step.first_row / Config::kTileKeys);
        if constexpr (Config::kChunks) {
          if (new_chunk) chunks.close(softmax);
        }
        Values values;
        ping_pong_wait();
        if constexpr (Values::kLeads) values.lead(p, take(v));
        mma_async(scores, queries, rows_of(k.stage()));  // S = Q K^T
        // O += P V, of the tile before
        values.template start<1>(softmax, out, p, Values::kLeads ? v.stage() : take(v));
        ping_pong_signal();
        if constexpr (!Config::kPreparesEarly) rules.prepare(step);
        mma_wait<1>(scores);
        release_factors();
        softmax_step<true>(rules, q_scales, softmax, scores, out);  // P = exp(S - m)
        fence_operand(scores);
        values.finish(softmax, out);
        v.release();
        p = weights(softmax, scores);
        if constexpr (Config::kChunks) {
          new_chunk ? chunks.put_away(earlier_chunks, out) : softmax.rescale(out);
        } else if constexpr (!Fp8<Value>) {
          // One branch for two rare events, since a second costs 1% at small head sizes.
          const ItemProgress progress{own_steps - 1, steps_left};
          if (softmax.has_moved() || progress.may_end_chunk()) {
            softmax.rescale(out);  // O *= exp(m_before - m)
            softmax.carry_over(carry, carried_sums, out, progress);
          }
        }
      }
      // Tiles come last to first, so only this one can begin with keys that are not in use.
      take(v);
      add_values(work, rules.first_column(), softmax, out, p);  // O += P V
      if constexpr (Config::kChunks) chunks.close(softmax), chunks.merge(earlier_chunks, out);
    }

    /// The same steps with no pipeline, for two cases. Where each warpgroup's queries have a list of their
    /// own, most steps are of use to only one. Loading K and V is then the limit, and a warpgroup that held V
    /// for a later step would stop the loads. And in fp8, P V may need the registers of the scores.
    FOVEAL_DEVICE void attend_in_turn(const Work& work, int own_steps, const RowScales<Config>& q_scales,
                                      Softmax& softmax, Out& out) {
      static_assert(!(Config::kPingPong && Config::kSkipsCells) && !Config::kChunks);
      auto& [k, v, steps] = kv;
      Rules rules(params.attention, work.sequence, work.head, work.first_row + coords.row());
      const auto queries = take_queries();
      Carry<Config::kValueSize> carry;
      LocalPieces<1> carried_sums;
      FOVEAL_NO_UNROLL
      for (int left = own_steps - 1; left >= 0; --left) {
        take(k);
        Step step = steps[k.index()];
        const bool frees_q = left == (Config::kQueriesInRegisters ? own_steps - 1 : 0);
        if (!keep_own_cells(work, step)) {
          k.release(), bias.skip();
          if (frees_q) q.release();
          v.skip();
        } else {
          Scores scores;
          mma_async(scores, queries, rows_of(k.stage()));  // S = Q K^T
          rules.prepare(step);
          mma_wait(scores);
          k.release();
          if (frees_q) q.release();
          softmax_step<Fp8<Value>>(rules, q_scales, softmax, scores, out);  // P = exp(S - m)
          if constexpr (!Fp8<Value>) softmax.rescale(out);                  // O *= exp(m_before - m)
          // In fp8 the exponentials outlast the products, so they are what the warpgroups take turns at.
          ping_pong_wait();
          fence_operand(scores);
          auto p = weights(softmax, scores);
          fence_operand(p);
          take(v);
          // After that wait, or ptxas would move the signal ahead of the exponentials.
          ping_pong_signal();
          add_values(work, step.first_row, softmax, out, p);  // O += P V
        }
        if constexpr (!Fp8<Value>)
          softmax.carry_over(carry, carried_sums, out, ItemProgress{own_steps, left});
      }
    }

    /// From dot products to the new m. With kHurries it first tries the quicker way to a row's max.
    template <bool kHurries>
    FOVEAL_DEVICE void softmax_step(Rules& rules, const RowScales<Config>& q_scales, Softmax& softmax,
                                    Scores& scores, Out& out) {
      if constexpr (Fp8<Value> && kFoldsKeyScale<Config> && kHurries) {
        // These dot products are the logits. Each branch round a rare case would cost 1%, so all share one.
        const bool is_usual =
            (u32{rules.is_partial()} | u32{q_scales.any_negative()} | softmax.unpromising_lanes()) == 0;
        if (is_usual && softmax.try_step(scores)) return;
      }
      q_scales.apply(scores);
      rules.make_logits(scores, bias.reader(coords));
      bias.release();
      if constexpr (Fp8<Value>) {
        softmax.step(scores, out);
      } else {
        kHurries ? softmax.step_by_bits(scores, rules.may_hide_rows()) : softmax.step(scores);
        rules.drop(scores);
      }
    }

    /// P, as a factor. In fp8 the exponentials come only now, since they give bytes.
    FOVEAL_DEVICE static auto weights(Softmax& softmax, const Scores& scores) {
      if constexpr (Fp8<Value>) {
        return softmax.weights(scores);
      } else {
        return to_operand<Value>(scores);
      }
    }

    /// With nothing else under way, for a tile of V that has landed. It may begin with keys not in use.
    template <class P>
    FOVEAL_DEVICE void add_values(const Work& work, int first_key, Softmax& softmax, Out& out, P& p) {
      auto& v = kv.v.stage();
      if constexpr (!Config::kGathers && !Fp8<Value>) clear_unused_keys(work, first_key, v);
      Values values;
      if constexpr (Values::kLeads) values.lead(p, v);
      values.start(softmax, out, p, v);
      values.finish(softmax, out);
      kv.v.release();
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
        if (Config::kInTurn || step < work.steps) ping_pong_wait(), ping_pong_signal();
        kv.v.skip();
      }
      return unseen;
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
