// The shared memory of the forward, and the producers that fill it. Q stays for a whole item, while K and V
// stream past.
#pragma once

#include "kernels/families/sm90/kv_loaders.cuh"
#include "kernels/families/sm90/kv_rings.cuh"
#include "kernels/families/sm90/staged_bias.cuh"
#include "kernels/families/sm90/staged_chunks.cuh"
#include "kernels/families/sm90/staged_result.cuh"
#include "kernels/families/sm90/transposer.cuh"
#include "kernels/families/sm90/widener.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal::sm90 {

template <class Config>
struct ForwardPipeline {
  using Params = ForwardParams;
  using Element = typename Config::Element;
  static constexpr bool kWidens = Config::kQuantised && !Fp8<Element>;
  /// The dtype of V and P. fp8 takes one instruction to become fp16, and four to become bf16.
  using Value = Either<kWidens, f16, Element>;

  using QTile = SharedTile<Element, Config::kTileQueries, Config::kHeadSize>;
  using Kv =
      Either<Fp8<Element>, TransposedKv<Config>, KvRings<Config, Element, Value, Config::kStreamedStages>>;
  using NarrowKv =
      Either<Fp8<Element>, typename TransposedKv<Config>::Arriving,
             KvRings<Config, typename Config::Cached, typename Config::Cached, Config::kStreamedStages>>;

  template <class Part>
  struct IfNarrow {
    Part narrow;
  };

  /// The address of any base but the first costs a test for null.
  struct Tiles : IfPresent<Config::kQuantised, IfNarrow<typename NarrowKv::Tiles>>,
                 StagedBias<Config>::Tiles,
                 StagedResult<Config>::Tiles,
                 StagedChunks<Config>::Tiles {
    QTile q[Config::kOwnedStages];
    typename Kv::Tiles kv;
  };

  struct Barriers : IfPresent<Config::kQuantised, IfNarrow<typename NarrowKv::Barriers>> {
    RingBarriers<Config::kOwnedStages> q;
    typename Kv::Barriers kv;
    typename StagedBias<Config>::Barriers bias;

    FOVEAL_DEVICE void init(int warps) {
      q.init(warps, Config::kPacksHeads ? kGatheringArrivals : 1), bias.init(warps);
      const int loading = Config::kProducerWarps * (Config::kGathers ? kGatheringArrivals : 1);
      if constexpr (Fp8<Element>) {
        this->narrow.k.init(warps + kWarpsInGroup, loading);
        this->narrow.v.init(kWarpsInGroup, loading);
        kv.v.init(warps, ptx::kWarpgroupSize);
      } else {
        kv.init(warps, kWidens ? ptx::kWarpgroupSize : loading);
        if constexpr (kWidens) this->narrow.init(kWarpsInGroup, loading);
      }
    }
  };

  /// The rings, as each warp sees them.
  struct Role {
    const Params& params;
    Ring<QTile, Config::kOwnedStages> q;
    Kv kv;
    /// Those that the cache arrives in.
    Either<Config::kQuantised, NarrowKv, Kv> arriving;
    StagedBias<Config> bias;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params),
          q(tiles.q, barriers.q),
          kv(make_kv(tiles, barriers)),
          arriving(of_cache(tiles), of_cache(barriers)),
          bias(tiles, barriers.bias) {}

   private:
    FOVEAL_DEVICE static Kv make_kv(Tiles& tiles, Barriers& barriers) {
      if constexpr (Fp8<Element>) {
        return {{tiles.narrow, barriers.narrow}, tiles.kv, barriers.kv};
      } else {
        return {tiles.kv, barriers.kv};
      }
    }

    template <class Memory>
    FOVEAL_DEVICE static auto& of_cache(Memory& memory) {
      if constexpr (Config::kQuantised) {
        return memory.narrow;
      } else {
        return memory.kv;
      }
    }
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::arriving, Role::bias;
    using Loader = KvLoader<Config>;

    int share = producer_share<Config>();
    Loader keys{};
    Loader values{};
    typename Loader::Place previous{};

    /// K runs one tile ahead of V, as in the consumers. But a V that must be transposed needs the time.
    FOVEAL_DEVICE void load(const Work& work, Step step, int index) {
      if (index == 0) {
        const int key_head = work.head / params.attention.group_size;
        keys.begin(params.k, work, key_head), values.begin(params.v, work, key_head);
      }
      const auto place = Loader::find(params.attention, work, step.first_row, share);
      keys.load(arriving.k, params.k, params.k_rows, work, place, share, [&] {
        if (share == 0 && ptx::elect_one()) arriving.steps[arriving.k.index()] = step;
      });
      if (share == 0) bias.load(params.bias, work, step);
      if constexpr (Fp8<Element>)
        return values.load(arriving.v, params.v, params.v_rows, work, place, share, [] {});
      FOVEAL_NO_UNROLL
      for (int tile = greater(index - 1, 0); tile < (index + 1 == work.steps ? index + 1 : index); ++tile)
        values.load(arriving.v, params.v, params.v_rows, work, tile < index ? previous : place, share, [] {});
      previous = place;
    }
  };

  struct OwnedProducer : Role {
    using Role::Role, Role::params, Role::q;

    FOVEAL_DEVICE void load(const Work& work) {
      if (work.steps == 0) return;
      const rules::Sequence& sequence = work.sequence;
      if constexpr (Config::kPacksHeads) {
        gather_queries(work);
      } else {
        load_tile(q, params.q, params.q.origin(sequence, sequence.queries, work.head), work.first_row);
      }
    }

   private:
    /// Packed rows are no box for TMA. A warpgroup that has no rows reads none.
    FOVEAL_DEVICE void gather_queries(const Work& work) {
      const Divisor& heads = params.attention.packed_heads;
      const int rows = round_up(work.sequence.queries.length * heads - work.first_row, kWarpgroupRows);
      QTile& tile = q.claim();
      FOVEAL_NO_UNROLL
      for (int first = 0; first < lesser(rows, Config::kTileQueries); first += ptx::kWarpSize) {
        const RowPlace place = RowPlace::packed(work.first_row + first + ptx::lane(), work.head, heads);
        gather_rows<ptx::kWarpSize, 16, ptx::Reuse::likely>(
            tile, first, place.in<Element>(params.q_rows, work.sequence), params.q_rows.width);
      }
      q.publish_gathered();
    }
  };

  FOVEAL_DEVICE static auto make_converter(const Params& params, Tiles& tiles, Barriers& barriers) {
    const Role role(params, tiles, barriers);
    return Either<kWidens, Widener<NarrowKv, Kv>, Transposer<Config>>(role.arriving, role.kv);
  }
};

}  // namespace foveal::sm90
