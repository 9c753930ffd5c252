// The rings of K and V that a forward streams.
#pragma once

#include "kernels/families/sm90/pipeline.cuh"
#include "kernels/scores/place.cuh"

namespace foveal::sm90 {

template <class Config, class Key, class Value, int kStages, int kValueStages = kStages>
struct KvRings {
  using KTile = SharedTile<Key, Config::kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Value, Config::kTileKeys, Config::kValueSize>;

  struct Tiles {
    KTile k[kStages];
    VTile v[kValueStages];
  };

  struct Barriers {
    RingBarriers<kStages> k;
    RingBarriers<kValueStages> v;
    /// Travels with K.
    Step steps[kStages];

    FOVEAL_DEVICE void init(int consumer_warps, int producer_arrivals) {
      k.init(consumer_warps, producer_arrivals), v.init(consumer_warps, producer_arrivals);
    }
  };

  Ring<KTile, kStages> k;
  Ring<VTile, kValueStages> v;
  Step* steps;

  FOVEAL_DEVICE KvRings(Tiles& tiles, Barriers& barriers)
      : k(tiles.k, barriers.k), v(tiles.v, barriers.v), steps(barriers.steps) {}
};

}  // namespace foveal::sm90
