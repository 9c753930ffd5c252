// The shared memory of the wide backward, and the producers that fill it. Each side of the scores has two
// tiles: a factor of S, which is Q or K, and a factor of dP, which is dO or V.
#pragma once

#include "kernels/families/sm90/wide/halves.cuh"
#include "kernels/families/sm90/wide/named_keys.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal::sm90::wide {

template <class Config>
struct BackwardPipeline {
  using Params = BackwardParams;
  using Element = typename Config::Element;

  static constexpr int kStreamedRows = Config::kOwnsKeys ? Config::kTileQueries : Config::kTileKeys;
  /// Whether each side's factor of dP has a tile of its own. dV needs no dP, but it multiplies dO by P.
  static constexpr bool kOwnsValues = !Config::kGradV && !(Config::kOwnsKeys && Config::kValuesAreKeys);
  static constexpr bool kStreamsValues = Config::kOwnsKeys || !Config::kValuesAreKeys;
  static constexpr int kOwnedValueColumns = Config::kValueSize - (Config::kHoldsValues ? kHeldChannels : 0);

  using ScoreTile = SharedTile<Element, kStreamedRows, Config::kHeadSize>;
  using ValueTile = SharedTile<Element, kStreamedRows, Config::kValueSize>;
  using WeightTile = SharedTile<Element, kWarpgroupRows, kStreamedRows>;
  using Terms = QueryTerms<Config::kTermsQueries>;

  struct OwnedValues {
    SharedTile<Element, kWarpgroupRows, kOwnedValueColumns> of_values;
  };

  struct Owned : IfPresent<kOwnsValues, OwnedValues> {
    SharedTile<Element, kWarpgroupRows, Config::kHeadSize> of_scores;
  };

  struct Probabilities {
    WeightTile p;
  };

  /// What the leader hands over. `weights` are dS, or P for dV.
  struct Handover : IfPresent<Config::kNamesKeys, Probabilities> {
    WeightTile weights;
  };

  struct StreamedValues {
    ValueTile of_values[Config::kValueStages];
  };

  struct Tiles : IfPresent<kStreamsValues, StreamedValues> {
    Owned owned;
    ScoreTile of_scores[Config::kScoreStages];
    Handover handover;
  };

  struct Barriers {
    RingBarriers<1> owned, handover;
    RingBarriers<Config::kScoreStages> of_scores;
    RingBarriers<Config::kValueStages> of_values;
    /// These travel with the streamed factor of S.
    Step steps[Config::kScoreStages];
    Either<Config::kOwnsKeys, Terms, NamedKeys> notes[Config::kScoreStages];

    /// Both warpgroups use the tile that the weights multiply. Under key_indices they use all the tiles.
    FOVEAL_DEVICE void init(int warps) {
      const int scattering = Config::kNamesKeys ? warps : kWarpsInGroup;
      owned.init(scattering, kGatheringArrivals), handover.init(scattering, ptx::kWarpgroupSize);
      of_scores.init(Config::kGradV ? kWarpsInGroup : warps,
                     Config::kGathers ? Config::kProducerWarps * kGatheringArrivals : 1);
      of_values.init(Config::kGradV ? warps : kWarpsInGroup);
    }
  };

  /// The rings, as each warp sees them.
  struct Role {
    const Params& params;
    Barriers& barriers;
    Ring<Owned, 1> owned;
    Ring<Handover, 1> handover;
    Ring<ScoreTile, Config::kScoreStages> of_scores;
    Ring<ValueTile, Config::kValueStages> of_values;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params),
          barriers(barriers),
          owned(&tiles.owned, barriers.owned),
          handover(&tiles.handover, barriers.handover),
          of_scores(tiles.of_scores, barriers.of_scores),
          of_values(value_stages(tiles), barriers.of_values) {}

    /// The start of a row of the owned tile in a tensor of its side, or null for zeros.
    [[nodiscard]] FOVEAL_DEVICE const Element* owned_row(const Rows& tensor, const Work& work,
                                                         int row) const {
      if constexpr (Config::kOwnsKeys) {
        const int key = work.first_row + row;
        return KeyPlace<false>(params.attention, work.sequence, key, work.keys_in_use.contains(key))
            .in<Element>(tensor, work.sequence, work.head);
      } else {
        return RowPlace::packed(work.first_row + row, work.head, params.attention.packed_heads)
            .in<Element>(tensor, work.sequence);
      }
    }

    [[nodiscard]] FOVEAL_DEVICE const Rows& owned_values() const {
      return Config::kOwnsKeys ? params.v_rows : params.grad_out_rows;
    }

   private:
    FOVEAL_DEVICE static ValueTile* value_stages(Tiles& tiles) {
      if constexpr (kStreamsValues) return tiles.of_values;
      return nullptr;
    }
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::barriers, Role::of_scores, Role::of_values;

    FOVEAL_DEVICE void load(const Work& work, Step step, int /*index*/) {
      if constexpr (Config::kOwnsKeys) {
        load_queries(work.sequence, step);
      } else {
        load_keys(work, step);
      }
    }

   private:
    FOVEAL_DEVICE void load_queries(const rules::Sequence& sequence, Step step) {
      const BackwardWorkspace& workspace = params.workspace;
      const Terms& terms = workspace.query_terms<kStreamedRows>(
          BackwardWorkspace::record<kStreamedRows>(params.attention, sequence, step.head, step.first_row));
      const TileOrigin origin = params.q.origin(sequence, sequence.queries, step.head);
      ScoreTile& tile = of_scores.claim();
      of_scores.publish_copies(sizeof(tile) + sizeof(terms), barriers.steps, step,
                               [&](ptx::Mbarrier& barrier) {
                                 copy_tile(tile, params.q, origin, step.first_row, barrier);
                                 ptx::load_bytes(ptx::shared_address(&barriers.notes[of_scores.index()]),
                                                 &terms, sizeof(terms), barrier);
                               });
      load_tile(of_values, params.grad_out, params.grad_out.origin(sequence, sequence.queries, step.head),
                step.first_row);
    }

    FOVEAL_DEVICE void load_keys(const Work& work, Step step) {
      const int share = producer_share<Config>();
      const int key_head = work.head / params.attention.group_size;
      KvLoader<Config> loader;
      const StepKeys<Config, KvLoader<Config>> found(params.attention, params.faults, work, step, share);
      loader.begin(params.k, work, key_head);
      loader.load(of_scores, params.k, params.k_rows, work, found.place(), share, [&] {
        if (share == 0 && ptx::elect_one()) barriers.steps[of_scores.index()] = step;
        found.write_to(barriers.notes[of_scores.index()]);
      });
      if constexpr (kStreamsValues) {
        loader.begin(params.v, work, key_head);
        loader.load(of_values, params.v, params.v_rows, work, found.place(), share, [] {});
      }
    }
  };

  struct OwnedProducer : Role {
    using Role::Role, Role::params, Role::owned;

    FOVEAL_DEVICE void load(const Work& work) {
      if (work.steps == 0) return;
      const auto gather = [&](auto& tile, const Rows& tensor) {
        gather_owned(tile, tensor.width, [&](int row) { return this->owned_row(tensor, work, row); });
      };
      Owned& stage = owned.claim();
      gather(stage.of_scores, Config::kOwnsKeys ? params.k_rows : params.q_rows);
      if constexpr (kOwnsValues) gather(stage.of_values, this->owned_values());
      owned.publish_gathered();
    }
  };
};

}  // namespace foveal::sm90::wide
