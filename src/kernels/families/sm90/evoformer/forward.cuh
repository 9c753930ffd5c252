// Evoformer's forward on Hopper, for bf16 heads of up to 32. There a score costs more than its products, so
// this kernel does as little as it can to each:
//
//   S = Q K^T + key bias / scale
//   P = exp2(S * scale * log2(e) + pair bias * log2(e))
//   (O, l) += P (V, 1)
//
// The tensor cores add the key bias and sum the rows. Two sequences share each element of the pair bias, and
// one's products run under the other's exponentials.
//
// It looks for no row max. A bf16 has the range of an fp32, so that is as exact as any softmax while l stays
// well inside it. Rows where it does not are marked, and families/evoformer/forward.cuh then does those
// again.
#pragma once

#include "kernels/families/sm90/evoformer/products.cuh"
#include "kernels/families/sm90/evoformer/result_stage.cuh"
#include "kernels/scores/packed_biases.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal::sm90 {

template <class Config>
concept EvoformerForwardConfig = requires {
  typename Config::Element;     // bf16.
  typename Config::PairBias;    // The pair bias's dtype.
  bool{Config::kKeyBiasFirst};  // The order in which the two biases are added.
  bool{Config::kStoresLse};     // The LSE sums P before it is rounded, at one more instruction a score.
};

template <EvoformerForwardConfig Config>
class EvoformerForward {
 public:
  using Params = EvoformerForwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(sizeof(Memory) <= kSharedBytes);
    extern __shared__ __align__(1024) unsigned char bytes[];
    auto& memory = *reinterpret_cast<Memory*>(bytes);
    if (ptx::thread_index() == 0) {
      memory.stage_barriers.init(kEvoformerWarps), memory.query_barriers.init(kEvoformerWarps);
      memory.result_barriers[0].init(), memory.result_barriers[1].init();
      ptx::fence_barrier_init();
    }
    memory.ones.fill();
    __syncthreads();
    if (ptx::thread_index() == 0) prefetch_first_item(params);
    ptx::follow_previous_kernel();
    take_roles<232>([&] { Producer(params, memory).run(); },
                    [&](int warpgroup) { store_results(params, memory, warpgroup); },
                    [&](WarpCoords coords) { Consumer(params, memory, coords).run(); });
  }

 private:
  using Pair = typename Config::PairBias;
  using FailedRows = evoformer::FailedRows;
  using Item = EvoformerItem<2>;
  using Scores = Accumulator<evoformer::kStepColumns>;
  using P = Operand<bf16, evoformer::kStepColumns>;

  static constexpr int kStages = sizeof(Pair) == 2 ? 4 : 3;

  struct Stage {
    HeadRows<bf16> k[2];
    HeadRows<bf16> v[2];
    evoformer::PairSquare<Pair> pairs[kEvoformerWarps][evoformer::PackedPairs::kSquaresInStrip];
    evoformer::Addends key_addends[2];
  };

  struct Queries {
    HeadRows<bf16, Params::kTileRows> q[2];
  };

  using Results = ResultStage<bf16, 2>;

  struct Memory {
    Stage stages[kStages];
    Queries queries;
    typename Results::Tiles results[2];
    Ones ones;
    typename Results::Barriers result_barriers[2];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<1> query_barriers;
    /// Travels with the queries.
    ItemNote note;
  };

  /// Where a strip's rows that must be done again are noted. Null past the last query.
  FOVEAL_DEVICE static FailedRows* entry_of(const Params& params, const Item& item, int strip) {
    const int tiles = ceil_div(params.attention.sequences.queries.rows, kWarpgroupRows);
    const int tile = item.first_row / kWarpgroupRows + strip / kWarpsInGroup;
    const i64 index =
        ((i64{item.outer} * params.groups + item.group) * params.heads + item.head) * tiles + tile;
    return tile < tiles ? params.failed + index : nullptr;
  }

  /// While the biases are still being packed.
  FOVEAL_DEVICE static void prefetch_first_item(const Params& params) {
    const Item item(params, ptx::block_index());
    FOVEAL_NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      const rules::Sequence own = item.sequence(params, i);
      const auto prefetch = [&](const TileSource& source, rules::Span span, int row) {
        const TileOrigin origin = source.origin(own, span, item.head);
        ptx::prefetch_box(source.map, 0, origin.row + row, origin.fine, origin.coarse);
      };
      prefetch(params.q, own.queries, item.first_row), prefetch(params.k, own.keys, 0),
          prefetch(params.v, own.keys, 0);
    }
  }

  FOVEAL_DEVICE static void store_results(const Params& params, Memory& memory, int warpgroup) {
    Results(memory.results[warpgroup], memory.result_barriers[warpgroup])
        .drain([&](ResultNote note, const auto& tiles) {
          const Item item(params, note.item);
          for (int i = 0; i < 2 && item.has(params, i); ++i) {
            const rules::Sequence own = item.sequence(params, i);
            store_tile(tiles[i], params.out, params.out.origin(own, own.queries, item.head),
                       item.first_row + warpgroup * kWarpgroupRows);
          }
        });
  }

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
      Item::for_each(params, [&](const Item& item, int number) {
        const int index = ptx::lane() % 2;
        const evoformer::KeySummary summary = item.summary(params, index);
        const float common_mask =
            summary.common_mask == ptx::exchange(summary.common_mask, 1) ? summary.common_mask : 0;
        const u32 extreme =
            ptx::or_in_warp(summary.is_extreme && common_mask == 0 ? FailedRows::all_rows(index) : 0);
        const ItemNote note{item.live_steps(params), number, common_mask};
        if (extreme != ~0U) load(item, note);

        // A quad has a strip.
        u32 large = large_rows(params.tables, params.pair_bias, {.outer = item.outer}, item.head,
                               item.first_row / kWarpRows + row_in_warp(), lane_in_quad(), 4);
        large |= ptx::exchange(large, 1), large |= ptx::exchange(large, 2);
        if (FailedRows* failed = entry_of(params, item, row_in_warp());
            failed != nullptr && lane_in_quad() == 0) {
          failed->by_biases[row_in_warp() % kWarpsInGroup] = extreme | large | large << 2;
          if (extreme == ~0U) failed->by_sums[row_in_warp() % kWarpsInGroup] = 0;
        }
      });
      queries.claim();
      queries.publish_copies(0, &memory.note, ItemNote{}, [](ptx::Mbarrier& /*barrier*/) {});
    }

    FOVEAL_DEVICE void load(const Item& item, const ItemNote& note) {
      const rules::Sequence own[] = {item.sequence(params, 0), item.sequence(params, 1)};
      Queries& tiles = queries.claim();
      queries.publish_copies(sizeof(Queries), &memory.note, note, [&](ptx::Mbarrier& barrier) {
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i)
          copy_tile(tiles.q[i], params.q, params.q.origin(own[i], own[i].queries, item.head), item.first_row,
                    barrier);
      });

      const evoformer::PackedPairs& packed = params.pair_bias;
      const auto* pairs =
          packed.strip<Pair>(packed.planes.index(own[0], item.head), item.first_row / kWarpRows);
      FOVEAL_NO_UNROLL
      for (u64 left = note.steps; left != 0; left &= left - 1) {
        const int step = ptx::lowest_bit(left);
        Stage& stage = stages.claim();
        stages.publish_copies(sizeof(Stage), [&](ptx::Mbarrier& barrier) {
          ptx::load_bytes(ptx::shared_address(stage.pairs), pairs + step * packed.squares_in_step(),
                          sizeof(stage.pairs), barrier);
          const int first_key = step * evoformer::kStepColumns;
          FOVEAL_UNROLL
          for (int i = 0; i < 2; ++i) {
            copy_tile(stage.k[i], params.k, params.k.origin(own[i], own[i].keys, item.head), first_key,
                      barrier);
            copy_tile(stage.v[i], params.v, params.v.origin(own[i], own[i].keys, item.head), first_key,
                      barrier);
            const i64 index = params.key_bias.planes.index(own[i], item.head) * packed.steps + step;
            ptx::load_bytes(ptx::shared_address(&stage.key_addends[i]), params.tables.key_addends + index,
                            sizeof(evoformer::Addends), barrier);
          }
        });
      }
    }
  };

  /// Two ways from S to log2(P). Each wants the pair bias times its kPairUnit.
  struct Usual {
    static constexpr bool kAddsKeyBias = true;
    static constexpr float kPairUnit = kLog2E;

    float unit;

    [[nodiscard]] FOVEAL_DEVICE static float row_max() { return 0; }

    FOVEAL_DEVICE void make_exponents(Scores& scores, const Scores& pair_bias) const {
      scores.for_each(
          [&](float& score, int half, int slot) { score = ptx::fused(score, unit, pair_bias(half, slot)); });
    }
  };

  /// Sequences that are all padding are common. Their scores must be rounded as they meet the mask, which
  /// then stands in for the row max.
  struct Padding {
    static constexpr bool kAddsKeyBias = false;
    static constexpr float kPairUnit = 1;

    const Attention& attention;
    float mask;

    [[nodiscard]] FOVEAL_DEVICE float row_max() const { return mask; }

    FOVEAL_DEVICE void make_exponents(Scores& scores, const Scores& pair_bias) const {
      evoformer::make_logits<Config>(scores, attention, pair_bias,
                                     [&](int /*half*/, int /*slot*/) { return mask; });
      scores.for_each([&](float& score, int /*half*/, int /*slot*/) { score = (score - mask) * kLog2E; });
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

    template <class Rule>
    FOVEAL_DEVICE P exponentiate(const Rule& rule, const Scores& pair_bias) {
      rule.make_exponents(scores, pair_bias);
      scores.for_each([&](float& score, int half, int /*slot*/) {
        score = ptx::exp2(score);
        if constexpr (Config::kStoresLse) sums[half] += score;
      });
      return to_operand<bf16>(scores);
    }
  };

  struct Consumer : Role {
    using Role::params, Role::memory, Role::stages, Role::queries;

    WarpCoords coords;
    Results results{memory.results[coords.group()], memory.result_barriers[coords.group()]};

    FOVEAL_DEVICE Consumer(const Params& params, Memory& memory, WarpCoords coords)
        : Role(params, memory), coords(coords) {}

    FOVEAL_DEVICE void run() {
      for (;;) {
        queries.wait();
        const ItemNote note = memory.note.in_warp();
        if (note.steps == 0) return results.close();
        const Item item(params, note.number);
        if (item.first_row + coords.group_row() >= params.attention.sequences.queries.rows) {
          queries.release();
          for (u64 left = note.steps; left != 0; left &= left - 1) stages.skip();
        } else if (ptx::any_lane(note.common_mask != 0)) {
          compute(Padding{params.attention, note.common_mask}, item, note);
        } else {
          compute(Usual{params.attention.score.scale * kLog2E}, item, note);
        }
      }
    }

    template <class Rule>
    FOVEAL_DEVICE void compute(const Rule& rule, const Item& item, const ItemNote& note) {
      Strip strips[2];
      FOVEAL_UNROLL
      for (int i = 1; i >= 0; --i) strips[i].q = queries.stage().q[i].read_rows(coords.warp_row());
      attend(rule, ptx::count_wide_bits(note.steps), strips[0], strips[1]);
      u32 failed = 0;
      results.fill({note.number}, [&](typename Results::Tiles& tiles) {
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i) failed |= finish(item, i, strips[i], rule.row_max(), tiles[i]);
      });
      if (const u32 in_warp = ptx::or_in_warp(failed); ptx::lane() == 0)
        entry_of(params, item, coords.warp)->by_sums[coords.in_group().warp] = in_warp;
    }

    /// ptxas serialises products that are conditional, or that run on into the next step. So the first P V
    /// has a P of zeros, and the last scores are made twice.
    template <class Rule>
    FOVEAL_DEVICE void attend(const Rule& rule, int steps, Strip& a, Strip& b) {
      Ring<Stage, kStages> behind = stages;
      const Stage* stage = &stages.wait();
      const Stage* earlier = stage;
      P b_p{};
      multiply_keys<Rule::kAddsKeyBias>(a.scores, a.q, stage->k[0], stage->key_addends[0]);
      mma_wait(a.scores);
      // Releasing Q as soon as it was read would take a fence.
      fence_operand(b.q), queries.release();
      FOVEAL_NO_UNROLL
      for (int left = steps; left > 0; --left) {
        Scores pair_bias = evoformer::read_squares<evoformer::kStepColumns>(stage->pairs[coords.warp]);
        pair_bias.scale(Rule::kPairUnit);
        add_values(b.out, b_p, earlier->v[1], memory.ones);
        multiply_keys<Rule::kAddsKeyBias>(b.scores, b.q, stage->k[1], stage->key_addends[1]);
        if (left > 1) stages.pass();
        const Stage& next = stages.wait();
        P a_p = a.exponentiate(rule, pair_bias);

        add_values(a.out, a_p, stage->v[0], memory.ones);
        multiply_keys<Rule::kAddsKeyBias>(a.scores, a.q, next.k[0], next.key_addends[0]);
        mma_wait<2>(b.scores, b.out);
        if (left < steps) behind.release();
        b_p = b.exponentiate(rule, pair_bias);
        fence_operand(b_p);
        // This has nothing to wait for, but it keeps ptxas from moving the next wait ahead of the
        // exponentials.
        stages.wait();
        mma_wait(a.scores, a.out);
        earlier = stage, stage = &next;
      }
      add_values(b.out, b_p, stage->v[1], memory.ones);
      mma_wait(b.out);
      stages.release();
    }

    /// O /= l. Returns this thread's bits of a FailedRows.
    FOVEAL_DEVICE u32 finish(const Item& item, int index, const Strip& strip, float row_max,
                             typename Results::Tile& tile) const {
      const QueryRows rows(item.to_store(params, index), item.head, item.first_row + coords.row());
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
          failed |= FailedRows::bit(row_in_warp(), index, half);
      }
      tile.write_rows(coords.in_group().warp_row(), to_operand<bf16>(out));
      store_residuals<bf16>(params.residual, rows, out);
      if constexpr (Config::kStoresLse) {
        const float sums[] = {quad_sum(strip.sums[0]), quad_sum(strip.sums[1])};
        const int half = lane_in_quad();
        const float log_sum = ptx::log2(half == 0 ? sums[0] : sums[1]) * kLn2;
        if (half < 2 && rows.exists(half))
          rows.stats_place(params.lse, params.stats, half)
              .store(row_max == 0 ? log_sum : row_max, row_max == 0 ? 0 : log_sum);
      }
      return failed;
    }
  };
};

}  // namespace foveal::sm90
