// Evoformer's forward on Hopper, for bf16 heads of up to 32. There a score costs more than its products, so
// this kernel does as little as it can to each:
//
//   S = Q K^T + key bias / scale      P = exp2(S * scale * log2(e) + pair bias * log2(e))      (O, l) += P
//   (V, 1)
//
// The tensor cores add the key bias and sum the rows. Two sequences share each element of the pair bias.
//
// It subtracts no row max. A bf16 has the range of an fp32, so that is as exact as any softmax while l stays
// well inside it. Rows where it does not are marked, and families/evoformer/forward.cuh then does those
// again.
//
// The kernel is persistent. One warp loads, and two warpgroups take 64 queries each in both sequences. One
// sequence's products run under the other's exponentials.
#pragma once

#include "kernels/families/sm90/evoformer_params.h"
#include "kernels/families/sm90/evoformer_tiles.cuh"
#include "kernels/families/sm90/pipeline.cuh"
#include "kernels/schedule/search.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal::sm90 {

template <class Config>
concept EvoformerConfig = requires {
  typename Config::Result;    // The dtype that it stores.
  typename Config::PairBias;  // The pair bias's dtype.
  bool{Config::kStoresLse};   // The LSE sums P before it is rounded, at one more instruction a score.
};

template <EvoformerConfig Config>
class EvoformerForward {
 public:
  using Params = EvoformerParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(sizeof(Memory) <= kSharedBytes);
    extern __shared__ __align__(1024) unsigned char bytes[];
    auto& memory = *reinterpret_cast<Memory*>(bytes);
    if (ptx::thread_index() == 0) {
      memory.stage_barriers.init(kConsumerWarps), memory.query_barriers.init(kConsumerWarps);
      ptx::fence_barrier_init();
    }
    memory.ones.fill();
    __syncthreads();
    ptx::follow_previous_kernel();
    if (const int warp = ptx::warp_index(); warp < 4) {
      ptx::shrink_registers<40>();
      if (warp == 0) Producer(params, memory).run();
    } else {
      ptx::grow_registers<232>();
      Consumer(params, memory, warp - 4).run();
    }
  }

 private:
  using Pair = typename Config::PairBias;
  using Scores = Accumulator<evoformer::kStepColumns>;
  using P = Operand<bf16, evoformer::kStepColumns>;

  static constexpr int kConsumerWarps = Params::kTileQueries / kWarpRows;
  static constexpr int kStages = 4;
  static constexpr int kNoItem = -1;

  struct Stage {
    HeadTile k[2];
    HeadTile v[2];
    evoformer::PairSquare<Pair> pairs[kConsumerWarps][evoformer::PackedPairs::kSquaresInStrip];
    evoformer::KeyTerms key_terms[2];
  };

  struct Queries {
    HeadTile q[2][2];
  };

  struct Memory {
    Stage stages[kStages];
    Queries queries;
    Ones ones;
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> query_barriers;
    /// Travels with the queries.
    int item;
  };

  struct Item {
    int first_row;
    int head;
    int group;
    int outer;

    FOVEAL_DEVICE Item(const Params& params, int number) {
      Unravel<int> unravel{number};
      first_row = Params::kTileQueries * unravel(params.tiles);
      head = unravel(params.heads);
      group = unravel(params.groups);
      outer = unravel.rest;
    }

    /// An odd count's last sequence is also its own partner, with no queries.
    [[nodiscard]] FOVEAL_DEVICE rules::Sequence sequence(const Params& params, int index) const {
      const rules::Sequences& all = params.sequences;
      const bool exists = 2 * group + index < all.inner_size;
      return {.outer = outer,
              .inner = 2 * group + (exists ? index : 0),
              .queries = {0, exists ? all.queries.rows : 0},
              .keys = {0, all.keys.rows}};
    }

    /// Notes a strip's rows that must be done again.
    FOVEAL_DEVICE void report(const Params& params, int strip, u32 rows) const {
      const int tiles = ceil_div(params.sequences.queries.rows, kWarpgroupRows);
      const int tile = first_row / kWarpgroupRows + strip / 4;
      const i64 index = ((i64{outer} * params.groups + group) * params.heads + head) * tiles + tile;
      if (tile < tiles) params.failed[index].strips[strip % 4] = rows;
    }
  };

  struct Role {
    const Params& params;
    Memory& memory;
    Ring<Stage, kStages> stages{memory.stages, memory.stage_barriers};
    Ring<Queries, 1> queries{&memory.queries, memory.query_barriers};

    FOVEAL_DEVICE Role(const Params& params, Memory& memory) : params(params), memory(memory) {}
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::memory, Role::stages, Role::queries;

    FOVEAL_DEVICE void run() {
      for (int number = ptx::block_index(); number < params.items;) {
        int next = 0;
        if (ptx::lane() == 0) next = ptx::block_count() + atomicAdd(params.claimed, 1);
        const Item item(params, number);
        if (has_unmasked_key(item)) {
          load(item, number);
        } else if (ptx::lane() < kConsumerWarps) {
          item.report(params, ptx::lane(), ~0U);
        }
        number = ptx::value_of_lane(next, 0);
      }
      queries.claim();
      queries.publish_copies(0, &memory.item, int{kNoItem}, [](ptx::Mbarrier& /*barrier*/) {});
    }

    /// Sequences that are all padding are common, and all their rows would fail.
    [[nodiscard]] FOVEAL_DEVICE bool has_unmasked_key(const Item& item) const {
      const evoformer::KeyBias* bias =
          params.key_bias.plane(item.sequence(params, ptx::lane() / 16), item.head);
      bool found = false;
      FOVEAL_NO_UNROLL
      for (int step = 0; step < params.key_bias.steps && !found; ++step) {
        const auto [a, b, c, d] =
            reinterpret_cast<const Vector<float, 4>*>(bias + step)[ptx::lane() % 16].values;
        found = ptx::any_lane(ptx::max(ptx::max(a, b), ptx::max(c, d)) > -4 * evoformer::kLargeBias);
      }
      return found;
    }

    FOVEAL_DEVICE void load(const Item& item, int number) {
      const rules::Sequence own[] = {item.sequence(params, 0), item.sequence(params, 1)};
      Queries& tiles = queries.claim();
      queries.publish_copies(sizeof(Queries), &memory.item, number, [&](ptx::Mbarrier& barrier) {
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const TileOrigin origin = params.q.origin(own[i / 2], own[0].queries, item.head);
          tiles.q[i / 2][i % 2].load(params.q, origin, item.first_row + i % 2 * kWarpgroupRows, barrier);
        }
      });

      const evoformer::PackedPairs& packed = params.pair_bias;
      const auto* pairs =
          packed.strip<Pair>(packed.planes.index(own[0], item.head), item.first_row / kWarpRows);
      FOVEAL_NO_UNROLL
      for (int step = 0; step < packed.steps; ++step, pairs += packed.squares_in_step()) {
        Stage& stage = stages.claim();
        stages.publish_copies(sizeof(Stage), [&](ptx::Mbarrier& barrier) {
          ptx::load_bytes(ptx::shared_address(stage.pairs), pairs, sizeof(stage.pairs), barrier);
          const int first_key = step * evoformer::kStepColumns;
          FOVEAL_UNROLL
          for (int i = 0; i < 2; ++i) {
            stage.k[i].load(params.k, params.k.origin(own[i], own[i].keys, item.head), first_key, barrier);
            stage.v[i].load(params.v, params.v.origin(own[i], own[i].keys, item.head), first_key, barrier);
            const i64 terms = params.key_bias.planes.index(own[i], item.head) * packed.steps + step;
            ptx::load_bytes(ptx::shared_address(&stage.key_terms[i]), params.key_terms + terms,
                            sizeof(evoformer::KeyTerms), barrier);
          }
        });
      }
    }
  };

  /// A warp's rows of one sequence.
  struct Strip {
    Operand<bf16, Params::kChannels> q;
    Scores scores;
    /// O, then l in each further column.
    Accumulator<Params::kChannels + 8> out{};
    /// This thread's part of l, from P before it is rounded.
    float sums[2] = {};

    /// P, given the pair bias times log2(e).
    FOVEAL_DEVICE P exponentiate(float unit, const Scores& pair_bias) {
      scores.for_each([&](float& score, int half, int slot) {
        score = ptx::exp2(ptx::fused(score, unit, pair_bias(half, slot)));
        if constexpr (Config::kStoresLse) sums[half] += score;
      });
      return to_operand<bf16>(scores);
    }
  };

  struct Consumer : Role {
    using Role::params, Role::memory, Role::stages, Role::queries;

    int warp;

    FOVEAL_DEVICE Consumer(const Params& params, Memory& memory, int warp)
        : Role(params, memory), warp(warp) {}

    FOVEAL_DEVICE void run() {
      for (queries.wait(); ptx::value_of_lane(memory.item, 0) != kNoItem; queries.wait()) {
        const Item item(params, ptx::value_of_lane(memory.item, 0));
        Strip strips[2];
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i)
          strips[i].q = queries.stage().q[i][warp / 4].read_rows(warp % 4 * kWarpRows);
        ptx::fence_async_proxy();
        queries.release();
        if (item.first_row + warp / 4 * kWarpgroupRows >= params.sequences.queries.rows) {
          for (int step = 0; step < params.pair_bias.steps; ++step) stages.skip();
          continue;
        }
        attend(strips[0], strips[1]);
        const u32 failed = finish(item, 0, strips[0]) | finish(item, 1, strips[1]);
        if (const u32 in_warp = ptx::or_in_warp(failed); ptx::lane() == 0) item.report(params, warp, in_warp);
      }
    }

    /// ptxas serialises products that are conditional, or that run on into the next step. So the first P V
    /// has a P of zeros, and the last scores are made twice.
    FOVEAL_DEVICE void attend(Strip& a, Strip& b) {
      const float unit = params.scale * kLog2E;
      Ring<Stage, kStages> behind = stages;
      const Stage* stage = &stages.wait();
      const Stage* earlier = stage;
      P b_weights{};
      multiply_keys(a.scores, a.q, stage->k[0], stage->key_terms[0]);
      mma_wait(a.scores);
      FOVEAL_NO_UNROLL
      for (int left = params.pair_bias.steps; left > 0; --left) {
        const Scores pair_bias = read_pair_bias(*stage);
        add_values(b.out, b_weights, earlier->v[1], memory.ones);
        multiply_keys(b.scores, b.q, stage->k[1], stage->key_terms[1]);
        if (left > 1) stages.pass();
        const Stage& next = stages.wait();
        P a_weights = a.exponentiate(unit, pair_bias);

        add_values(a.out, a_weights, stage->v[0], memory.ones);
        multiply_keys(a.scores, a.q, next.k[0], next.key_terms[0]);
        mma_wait<2>(b.scores, b.out);
        if (left < params.pair_bias.steps) behind.release();
        b_weights = b.exponentiate(unit, pair_bias);
        fence_operand(b_weights);
        // This has nothing to wait for, but it keeps ptxas from moving the next wait ahead of the
        // exponentials.
        stages.wait();
        mma_wait(a.scores, a.out);
        earlier = stage, stage = &next;
      }
      add_values(b.out, b_weights, stage->v[1], memory.ones);
      mma_wait(b.out);
      stages.release();
    }

    [[nodiscard]] FOVEAL_DEVICE Scores read_pair_bias(const Stage& stage) const {
      Scores bias = evoformer::read_squares<evoformer::kStepColumns>(stage.pairs[warp]);
      bias.scale(kLog2E);
      return bias;
    }

    /// O /= l. Returns this thread's bits of a FailedRows.
    FOVEAL_DEVICE u32 finish(const Item& item, int index, const Strip& strip) const {
      const QueryRows rows(item.sequence(params, index), item.head,
                           item.first_row + warp * kWarpRows + row_in_warp());
      Accumulator<Params::kChannels> out;
      u32 failed = 0;
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float sum = strip.out(half, out.kSlots);
        const float per_sum = ptx::reciprocal(sum);
        // NaN if O has overflowed.
        float checked = sum;
        FOVEAL_UNROLL
        for (int slot = 0; slot < out.kSlots; ++slot) {
          out(half, slot) = strip.out(half, slot) * per_sum;
          checked = ptx::fused(out(half, slot), 0, checked);
        }
        if (!(checked > 0x1p-40F && checked < 0x1p110F) && rows.exists(half))
          failed |= evoformer::FailedRows::bit(row_in_warp(), index, half);
      }
      const ForwardResults& results = params.results;
      rows.template store<typename Config::Result>(results.out, out);
      store_residuals<typename Config::Result>(results.residual, rows, out);
      if constexpr (Config::kStoresLse) {
        const float sums[] = {quad_sum(strip.sums[0]), quad_sum(strip.sums[1])};
        if (const int half = lane_in_quad(); half < 2 && rows.exists(half))
          rows.stats_place(results.lse, results.stats, half)
              .store(ptx::log2(half == 0 ? sums[0] : sums[1]) * kLn2, 0);
      }
      return failed;
    }
  };
};

}  // namespace foveal::sm90
