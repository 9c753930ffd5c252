// The shared memory of Hopper's Evoformer backward, and the producer that fills it. An item's rows stay,
// while the other side's rows and the pair bias stream past.
#pragma once

#include "kernels/families/sm90/evoformer/result_stage.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal::sm90 {

/// What goes with 64 keys; QueryValues is the same for queries.
struct KeyValues {
  evoformer::Addends bias_addends;
  evoformer::KeyBias bias;
};

template <class Config>
struct EvoformerBackwardPipeline {
  using Params = EvoformerBackwardParams;
  using Element = typename Config::Element;
  using Pair = typename Config::PairBias;
  using Item = EvoformerItem<Config::kSequences>;

  static constexpr bool kOwnsKeys = Config::kOwnsKeys;
  static constexpr int kSequences = Config::kSequences;
  static constexpr int kColumns = evoformer::kStepColumns;
  /// dQ, or dK and dV.
  static constexpr int kGradients = kOwnsKeys ? 2 : 1;
  static constexpr bool kSumsPairs = !kOwnsKeys && Config::kBiasGradient;

  /// An item's rows in one sequence: Q and dO, or K and V.
  struct Owned {
    HeadRows<Element, Params::kTileRows> tiles[2];
    /// For each warpgroup.
    Either<kOwnsKeys, KeyValues, QueryValues> values[2];
  };

  struct Streamed {
    HeadRows<Element> tiles[2];
  };

  struct Stage {
    Streamed sequences[kSequences];
    evoformer::PairSquare<Pair> pairs[kEvoformerWarps][evoformer::PackedPairs::kSquaresInStrip];
    Either<kOwnsKeys, QueryValues, KeyValues> values[kSequences];
  };

  /// A sequence's buffer is free a few tiles before the next item needs it, unless sequences are few.
  static constexpr int kOwnedStages = kSequences > 2 ? 1 : 2;

  /// Four tiles have just the room for a warpgroup's additions to the pair bias's gradient.
  using Results = ResultStage<Element, 4>;

  struct Resident {
    Owned owned[kSequences * kOwnedStages];
    typename Results::Tiles results[2];
  };

  static constexpr int kStages = (kSharedBytes - 1024 - sizeof(Resident)) / sizeof(Stage);
  static_assert(kStages >= 2);

  struct Memory : Resident {
    Stage stages[kStages];
    RingBarriers<kStages> stage_barriers;
    RingBarriers<kOwnedStages> owned_barriers[kSequences];
    typename Results::Barriers result_barriers[2];
    /// The item that each stage belongs to.
    ItemNote notes[kStages];

    FOVEAL_DEVICE void init() {
      stage_barriers.init(kEvoformerWarps);
      for (auto& barriers : owned_barriers) barriers.init(kEvoformerWarps);
      result_barriers[0].init(), result_barriers[1].init();
      ptx::fence_barrier_init();
    }
  };

  /// The rings, as the producer and each consumer warp see them.
  struct Role {
    const Params& params;
    Memory& memory;
    Ring<Stage, kStages> stages{memory.stages, memory.stage_barriers};
    /// Keeps the place in every sequence's ring.
    Ring<Owned, kOwnedStages> all_owned{memory.owned, memory.owned_barriers[0]};

    FOVEAL_DEVICE Role(const Params& params, Memory& memory) : params(params), memory(memory) {}

    [[nodiscard]] FOVEAL_DEVICE Ring<Owned, kOwnedStages> owned(int index) const {
      Ring<Owned, kOwnedStages> ring(memory.owned + index * kOwnedStages, memory.owned_barriers[index]);
      ring.keep_pace_with(all_owned);
      return ring;
    }
  };

  FOVEAL_DEVICE static rules::Span span(const rules::Sequence& sequence, bool of_keys) {
    return of_keys ? sequence.keys : sequence.queries;
  }

  /// A store warp's life.
  FOVEAL_DEVICE static void store_results(const Params& params, Memory& memory, int warpgroup) {
    Results(memory.results[warpgroup], memory.result_barriers[warpgroup])
        .drain([&](ResultNote note, const auto& tiles) {
          const Item item(params, note.item);
          const int first_row = item.first_row + warpgroup * kWarpgroupRows;
          if (kSumsPairs && note.step != ResultNote::kNone) {
            const evoformer::PackedPairs& sums = params.pair_sums;
            const i64 plane =
                sums.planes.index({.outer = item.outer, .inner = item.group % sums.planes.inner}, item.head);
            ptx::add_floats(
                sums.strip<float>(plane, first_row / kWarpRows) + note.step * sums.squares_in_step(),
                tiles[0].address(), sizeof(tiles));
            return;
          }
          // Sums repeat only if this item's additions land before the next one's.
          if (params.claimed == nullptr) ptx::wait_stores();
          FOVEAL_NO_UNROLL
          for (int i = 0; i < kSequences * kGradients && item.has(params, i / kGradients); ++i) {
            const rules::Sequence sequence = item.sequence(params, i / kGradients);
            const TileSource& tensor = params.gradients[i % kGradients];
            store_tile(tiles[i], tensor, tensor.origin(sequence, span(sequence, kOwnsKeys), item.head),
                       first_row);
          }
        });
  }

  struct Producer : Role {
    using Role::Role, Role::params, Role::memory, Role::stages;

    FOVEAL_DEVICE void run() {
      Item::for_each(params, [&](const Item& item, int number) {
        const ItemNote note{steps_of(item), number};
        FOVEAL_NO_UNROLL
        for (u64 left = note.steps; left != 0; left &= left - 1) {
          load_step(item, note, ptx::lowest_bit(left));
          // The previous item frees a stage before it frees its rows.
          if (left == note.steps) load_owned(item);
        }
      });
      stages.claim();
      stages.publish_copies(0, memory.notes, ItemNote{}, [](ptx::Mbarrier& /*barrier*/) {});
    }

   private:
    [[nodiscard]] FOVEAL_DEVICE u64 steps_of(const Item& item) const {
      const u64 live = item.live_steps(params);
      if constexpr (!kOwnsKeys) return live;
      // A tile of keys is two steps' worth. If both are dead, one step of queries gives them their zeros.
      const bool is_dead = (live >> item.first_row / kColumns & 0b11) == 0;
      return is_dead ? 1 : evoformer::KeySummary::all_steps(params.pair_bias.steps);
    }

    FOVEAL_DEVICE void load_owned(const Item& item) {
      FOVEAL_NO_UNROLL
      for (int i = 0; i < kSequences; ++i) {
        const rules::Sequence sequence = item.sequence(params, i);
        const rules::Span rows = span(sequence, kOwnsKeys);
        auto ring = this->owned(i);
        Owned& owned = ring.claim();
        ring.publish_copies(sizeof(owned.tiles) + sizeof(owned.values), [&](ptx::Mbarrier& barrier) {
          FOVEAL_UNROLL
          for (int j = 0; j < 2; ++j) {
            const TileSource& source = params.owned[j];
            copy_tile(owned.tiles[j], source, source.origin(sequence, rows, item.head), item.first_row,
                      barrier);
            const int step = lesser(item.first_row + j * kWarpgroupRows, rows.length - 1) / kColumns;
            load_values(owned.values[j], sequence, item.head, step, barrier);
          }
        });
      }
      this->all_owned.pass();
    }

    FOVEAL_DEVICE void load_step(const Item& item, const ItemNote& note, int step) {
      const evoformer::PackedPairs& packed = params.pair_bias;
      const auto* pairs = packed.strip<Pair>(packed.planes.index({.outer = item.outer}, item.head),
                                             item.first_row / kWarpRows);
      Stage& stage = stages.claim();
      constexpr u32 kBytes = sizeof(stage.sequences) + sizeof(stage.pairs) + sizeof(stage.values);
      stages.publish_copies(kBytes, memory.notes, note, [&](ptx::Mbarrier& barrier) {
        load(stage.pairs, pairs + step * packed.squares_in_step(), barrier);
        FOVEAL_NO_UNROLL
        for (int i = 0; i < kSequences; ++i) {
          const rules::Sequence sequence = item.sequence(params, i);
          FOVEAL_UNROLL
          for (int j = 0; j < 2; ++j) {
            const TileSource& source = params.streamed[j];
            copy_tile(stage.sequences[i].tiles[j], source,
                      source.origin(sequence, span(sequence, !kOwnsKeys), item.head), step * kColumns,
                      barrier);
          }
          load_values(stage.values[i], sequence, item.head, step, barrier);
        }
      });
    }

    FOVEAL_DEVICE void load_values(KeyValues& values, const rules::Sequence& sequence, int head, int step,
                                   ptx::Mbarrier& barrier) const {
      const i64 index = params.key_bias.planes.index(sequence, head) * params.key_bias.steps + step;
      load(values.bias_addends, params.tables.key_addends + index, barrier);
      load(values.bias, params.key_bias.data + index, barrier);
    }

    FOVEAL_DEVICE void load_values(QueryValues& values, const rules::Sequence& sequence, int head, int step,
                                   ptx::Mbarrier& barrier) const {
      load(values, &params.query_values.at(sequence, head, step), barrier);
    }

    template <class T>
    FOVEAL_DEVICE static void load(T& destination, const void* source, ptx::Mbarrier& barrier) {
      ptx::load_bytes(ptx::shared_address(&destination), source, sizeof(T), barrier);
    }
  };
};

}  // namespace foveal::sm90
