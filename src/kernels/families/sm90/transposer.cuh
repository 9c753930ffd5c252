// The 8-bit tensor cores read no transposed factor, so P V needs each channel's keys side by side. One more
// warpgroup transposes each tile of V on its way to the consumers. K goes to them as it arrives.
#pragma once

#include "kernels/families/sm90/kv_rings.cuh"
#include "kernels/families/sm90/unused_keys.cuh"

namespace foveal::sm90 {

/// What the consumers see in place of KvRings.
template <class Config>
struct TransposedKv {
  using Arriving = KvRings<Config, e4m3, e4m3, Config::kStreamedStages>;
  /// (V, 1)^T. The product with the ones gives P's row sums. Keys lie in the order of `to_operand`.
  using VTile = SharedTile<e4m3, Config::kValueSize + kChannelsOfOnes, Config::kTileKeys>;

  struct Tiles {
    VTile v[kTransposedStages];
  };

  struct Barriers {
    RingBarriers<kTransposedStages> v;
  };

  Ring<typename Arriving::KTile, Config::kStreamedStages> k;
  Ring<VTile, kTransposedStages> v;
  Step* steps;

  FOVEAL_DEVICE TransposedKv(const Arriving& arriving, Tiles& tiles, Barriers& barriers)
      : k(arriving.k), v(tiles.v, barriers.v), steps(arriving.steps) {}
};

template <class Config>
class Transposer {
  using Kv = TransposedKv<Config>;
  using Arriving = typename Kv::Arriving;

 public:
  /// The first `publish` announces the ones too.
  FOVEAL_DEVICE Transposer(const Arriving& arriving, const Kv& kv) : arriving_(arriving), transposed_(kv.v) {
    constexpr u32 kFourOnes = 0x38383838;
    static_assert(kChannelsOfOnes * Kv::VTile::kRowBytes == ptx::kWarpgroupSize * sizeof(FourWords));
    FOVEAL_UNROLL
    for (int stage = 0; stage < kTransposedStages; ++stage) {
      auto* ones = reinterpret_cast<FourWords*>((&transposed_.stage())[stage].storage[0][Config::kValueSize]);
      ones[threadIdx.x % ptx::kWarpgroupSize] = {{kFourOnes, kFourOnes, kFourOnes, kFourOnes}};
    }
  }

  FOVEAL_DEVICE void load(const Work& work) {
    auto& [k, v, steps] = arriving_;
    FOVEAL_NO_UNROLL
    for (int left = work.steps; left > 0; --left) {
      k.wait();
      const int first_key = steps[k.index()].first_row;
      k.release();
      v.wait();
      if constexpr (!Config::kGathers) clear_unused_keys(work, first_key, v.stage());
      transpose(v.stage(), transposed_.claim());
      ptx::fence_async_proxy();
      transposed_.publish(), v.release();
    }
  }

 private:
  /// A warp takes 32 keys, 16 channels at a time. A matrix load transposes pairs of bytes, which leaves lane
  /// 4 g + t with channels 2 g and 2 g + 1 of keys 2 t and 2 t + 1, out of each 8. Those are the keys whose P
  /// that lane has, so it need only sort its bytes by channel.
  FOVEAL_DEVICE static void transpose(const typename Arriving::VTile& from, typename Kv::VTile& to) {
    const u32 first_key = threadIdx.x % ptx::kWarpgroupSize / ptx::kWarpSize * 32;
    if (first_key >= Config::kTileKeys) return;
    const u32 lane = ptx::lane();
    // Eight even rows would share four banks, so quads 4 to 7 store their odd channel first.
    const u32 stored_first = lane < 16 ? 0x6420 : 0x7531;
    const u32 channel = lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
    const u32 target = to.address() + to.piece_offset(channel, first_key / 16 + lane / 16);

    constexpr int kPieces = Config::kValueSize / 16;
    // Reads of shared memory queue behind the products, so several are in flight.
    constexpr int kInFlight = 4;
    FOVEAL_UNROLL
    for (int first = 0; first < kPieces; first += kInFlight) {
      u32 pairs[kInFlight][4];
      FOVEAL_UNROLL
      for (int i = 0; i < kInFlight && first + i < kPieces; ++i)
        ptx::load_transposed_matrices(pairs[i],
                                      from.address() + from.piece_offset(first_key + lane, first + i));
      FOVEAL_UNROLL
      for (int i = 0; i < kInFlight && first + i < kPieces; ++i) {
        const auto of_channel = [&](int n) {
          return ptx::pick_bytes(pairs[i][n & 2], pairs[i][n | 1], stored_first ^ n % 2 * 0x1111);
        };
        ptx::store_matrices(target + (first + i) * 16 * to.kRowBytes,
                            {of_channel(0), of_channel(1), of_channel(2), of_channel(3)});
      }
    }
  }

  Arriving arriving_;
  Ring<typename Kv::VTile, kTransposedStages> transposed_;
};

}  // namespace foveal::sm90
