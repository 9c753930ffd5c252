// The shared memory of the wide forward, and the producers that fill it. At most two tiles of keys fit beside
// Q. Each half of a tile's channels therefore has a ring of its own, and is refilled as soon as it is done
// with.
#pragma once

#include "kernels/families/sm90/wide/halves.cuh"
#include "kernels/families/sm90/wide/named_keys.cuh"
#include "kernels/families/sm90/wide/narrow_loader.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal::sm90::wide {

/// The two rings of a streamed tensor.
template <class Config, int kChannels, int kLowerChannels, int kStages>
struct HalfRings {
  static constexpr int kLower = kLowerChannels;

  using Lower = SharedTile<typename Config::Element, Config::kTileKeys, kLower>;
  using Upper = SharedTile<typename Config::Element, Config::kTileKeys, kChannels - kLower>;

  struct Tiles {
    Lower lower[kStages];
    Upper upper[kStages];
  };

  struct Barriers {
    RingBarriers<kStages> lower, upper;

    /// One warpgroup is the last to use each half.
    FOVEAL_DEVICE void init(int producer_arrivals) {
      lower.init(kWarpsInGroup, producer_arrivals), upper.init(kWarpsInGroup, producer_arrivals);
    }
  };

  Ring<Lower, kStages> lower;
  Ring<Upper, kStages> upper;

  FOVEAL_DEVICE HalfRings(Tiles& tiles, Barriers& barriers)
      : lower(tiles.lower, barriers.lower), upper(tiles.upper, barriers.upper) {}
};

template <class Config>
struct ForwardPipeline {
  using Params = ForwardParams;
  using Element = typename Config::Element;

  static constexpr bool kHasV = !Config::kValuesAreKeys;
  static constexpr bool kNarrow = Config::kNarrowChannels > 0;
  static constexpr int kLower = lower_channels(Config::kValueSize);

  using QTile = SharedTile<Element, kWarpgroupRows, Config::kHeadSize>;
  using PTile = SharedTile<Element, kWarpgroupRows, Config::kTileKeys>;
  /// K is cut where V is, so that a view of it gives the bits of a copy.
  using K = HalfRings<Config, Config::kHeadSize, (Config::kHeadSize > kLower ? kLower : kLower / 2 / 64 * 64),
                      Config::kScoreStages>;
  using V = Either<kHasV, HalfRings<Config, Config::kValueSize, kLower, Config::kValueStages>, K>;

  template <class Part>
  struct IfV {
    Part v;
  };

  struct Tiles : IfPresent<kHasV, IfV<typename V::Tiles>> {
    QTile q;
    typename K::Tiles k;
    PTile p;
  };

  /// The warps that widen fp8 set the pace, so two others look up the keys for them.
  static constexpr int kFinderWarps = kNarrow ? Config::kTileKeys / ptx::kWarpSize : 0;

  struct FoundKeys {
    FoundKey<Config> of_rows[Config::kTileKeys];
  };

  struct Barriers : IfPresent<kHasV, IfV<typename V::Barriers>> {
    RingBarriers<1> q, p, found;
    typename K::Barriers k;
    /// These travel with the upper half of K.
    Step steps[Config::kScoreStages];
    NamedKeys named[Config::kScoreStages];
    /// These travel with P: the maxima of a quad's two rows and the bits of the step's first key, or at the
    /// end their sums.
    Vector<float, 4> of_quads[kWarpgroupRows / 2];
    /// One stage is enough, since the finders hold the next step's in registers.
    FoundKeys found_keys;

    FOVEAL_DEVICE void init(int /*warps*/) {
      constexpr int kOfWarp = kNarrow ? ptx::kWarpSize : Config::kGathers ? kGatheringArrivals : 1;
      const int loading = Config::kProducerWarps * kOfWarp;
      q.init(kWarpsInGroup, kGatheringArrivals), p.init(kWarpsInGroup, ptx::kWarpgroupSize), k.init(loading);
      if constexpr (kHasV) this->v.init(loading);
      if constexpr (kNarrow) found.init(Config::kProducerWarps, Config::kTileKeys);
    }
  };

  /// The rings, as each warp sees them.
  struct Role {
    const Params& params;
    Barriers& barriers;
    Ring<QTile, 1> q;
    Ring<PTile, 1> p;
    K k;
    Ring<FoundKeys, 1> found;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params),
          barriers(barriers),
          q(&tiles.q, barriers.q),
          p(&tiles.p, barriers.p),
          k(tiles.k, barriers.k),
          found(&barriers.found_keys, barriers.found),
          v_(of_values(tiles), of_values(barriers)) {}

    FOVEAL_DEVICE V& v() {
      if constexpr (kHasV) {
        return v_;
      } else {
        return k;
      }
    }

   private:
    template <class Memory>
    FOVEAL_DEVICE static auto& of_values(Memory& memory) {
      if constexpr (kHasV) {
        return memory.v;
      } else {
        return memory.k;
      }
    }

    V v_;
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::barriers, Role::k, Role::v, Role::found;

    template <class Halves>
    using Loader = Either<kNarrow, NarrowLoader<Config, Halves>, KvLoader<Config>>;

    int share = producer_share<Config>();
    Loader<K> keys{};
    Loader<V> values{};

    FOVEAL_DEVICE void load(const Work& work, Step step, int index) {
      if (index == 0) {
        const int key_head = work.head / params.attention.group_size;
        keys.begin(params.k, work, key_head), values.begin(params.v, work, key_head);
      }
      if constexpr (kNarrow) {
        widen_halves(work, step, index);
      } else {
        copy_halves(work, step);
      }
    }

   private:
    FOVEAL_DEVICE void describe(Step step) {
      if (share == 0 && ptx::elect_one()) barriers.steps[k.upper.index()] = step;
    }

    FOVEAL_DEVICE void copy_halves(const Work& work, Step step) {
      const StepKeys<Config, Loader<K>> own(params.attention, params.faults, work, step, share);
      const auto& place = own.place();
      const auto claimed = [&] { describe(step), own.write_to(barriers.named[k.upper.index()]); };
      keys.load(k.upper, params.k, params.k_rows, work, place, share, claimed, K::kLower);
      keys.load(k.lower, params.k, params.k_rows, work, place, share, [] {});
      if constexpr (kHasV) {
        values.load(v().upper, params.v, params.v_rows, work, place, share, [] {}, kLower);
        values.load(v().lower, params.v, params.v_rows, work, place, share, [] {});
      }
    }

    FOVEAL_DEVICE void widen_halves(const Work& work, Step step, int index) {
      const int row = share * kWarpRows + ptx::lane() % kWarpRows;
      const FoundKey<Config> own = found.wait().of_rows[row];
      found.release();
      const auto claimed = [&] {
        describe(step);
        if (Config::kNamesKeys && ptx::lane() < kWarpRows)
          barriers.named[k.upper.index()].positions[row] = own.position;
      };
      // Copies can be left to the next step only in a ring of two stages, which K has if it is V too.
      static_assert(kHasV || Config::kScoreStages == 2);
      const Turn turn = kHasV ? Turn{} : Turn{.first = index == 0, .last = index + 1 == work.steps};
      keys.load(k, params, params.k_rows, work, own.place, share, turn, claimed);
      if constexpr (kHasV) values.load(v(), params, params.v_rows, work, own.place, share, turn, [] {});
    }
  };

  struct Finder : Role {
    using Role::Role, Role::params, Role::found;

    FOVEAL_DEVICE void find(const Work& work, int share) {
      if (work.steps == 0) return;
      const int row = share * ptx::kWarpSize + ptx::lane();
      Walk<Config>(params.attention, work).for_each([&](Step step, int /*index*/) {
        const FoundKey<Config> key = key_at(work, step.first_row + row);
        found.claim().of_rows[row] = key;
        found.publish();
      });
    }

   private:
    [[nodiscard]] FOVEAL_DEVICE FoundKey<Config> key_at(const Work& work, int column) const {
      if constexpr (Config::kNamesKeys) {
        return find_named_key<Config>(params.attention, params.faults, work, column);
      } else {
        return {{params.attention, work.sequence, column, work.keys_in_use.contains(column)}};
      }
    }
  };

  struct OwnedProducer : Role {
    using Role::Role, Role::params, Role::q;

    FOVEAL_DEVICE void load(const Work& work) {
      if (work.steps == 0) return;
      gather_owned(q.claim(), params.q_rows.width, [&](int row) {
        const RowPlace place =
            RowPlace::packed(work.first_row + row, work.head, params.attention.packed_heads);
        return place.in<Element>(params.q_rows, work.sequence);
      });
      q.publish_gathered();
    }
  };
};

}  // namespace foveal::sm90::wide
