// The 8-bit tensor cores read no transposed factor, so P V needs each channel's keys side by side. One more
// warpgroup transposes each tile of V on its way to the consumers. K goes to them as it arrives.
#pragma once

#include "kernels/families/sm90/kv_rings.cuh"
#include "kernels/families/sm90/skeleton.cuh"

namespace foveal::sm90 {

/// What the consumers see in place of KvRings.
template <class Config>
struct TransposedKv {
  /// V has more stages after it is transposed, so it needs fewer before.
  using Arriving = KvRings<Config, e4m3, e4m3, Config::kStreamedStages, Config::kStreamedStages / 2>;
  /// (V, 1)^T. The product with the ones gives P's row sums. Keys lie in the order of `to_fp8_operand`.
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
    constexpr u64 kEightOnes = 0x3838383838383838;
    static_assert(kChannelsOfOnes * Kv::VTile::kRowBytes == ptx::kWarpgroupSize * sizeof(u64));
    FOVEAL_UNROLL
    for (int stage = 0; stage < kTransposedStages; ++stage) {
      auto* ones = reinterpret_cast<u64*>((&transposed_.stage())[stage].storage[0][Config::kValueSize]);
      ones[threadIdx.x % ptx::kWarpgroupSize] = kEightOnes;
    }
  }

  FOVEAL_DEVICE void load(const Work& work) {
    auto& [k, v, steps] = arriving_;
    FOVEAL_NO_UNROLL
    for (int left = work.steps; left > 0; --left) {
      k.wait();
      const int first_in_use = work.keys_in_use.begin - steps[k.index()].first_row;
      k.release();
      v.wait();
      transpose(v.stage(), transposed_.claim(), first_in_use);
      ptx::fence_async_proxy();
      transposed_.publish(), v.release();
    }
  }

 private:
  /// A warp takes 32 keys, 16 channels at a time. A matrix load transposes pairs of bytes, which leaves lane
  /// 4 g + t with channels 2 g and 2 g + 1 of keys 2 t and 2 t + 1, out of each 8. Those are the keys whose P
  /// that lane has, so it need only sort its bytes by channel.
  FOVEAL_DEVICE static void transpose(const typename Arriving::VTile& from, typename Kv::VTile& to,
                                      int first_in_use) {
    const int first_key = ptx::warp_index() % kWarpsInGroup * 32;
    if (first_key >= Config::kTileKeys) return;
    const u32 lane = ptx::lane();
    // Eight even rows would share four banks, so quads 4 to 7 store their odd channel first.
    const u32 stored_first = lane < 16 ? 0x6420 : 0x7531;
    const u32 channel = lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
    // Keys before those in use may hold NaN. They have no weight, so the first that is in use stands in.
    const u32 source = from.address() + from.piece_offset(greater(first_key + ptx::lane(), first_in_use), 0);
    const u32 target = to.address() + to.piece_offset(channel, first_key / 16 + lane / 16);

    constexpr int kPieces = Config::kValueSize / 16;
    // Reads of shared memory queue behind the products, so several are in flight.
    constexpr int kInFlight = 3;
    u32 in_flight[kInFlight][4];
    FOVEAL_UNROLL
    for (int piece = -kInFlight; piece < kPieces; ++piece) {
      auto& pairs = in_flight[(piece + kInFlight) % kInFlight];
      const auto of_channel = [&](int n) {
        return ptx::pick_bytes(pairs[n & 2], pairs[n | 1], stored_first ^ n % 2 * 0x1111);
      };
      if (piece >= 0)
        ptx::store_matrices(target + piece * 16 * to.kRowBytes,
                            {of_channel(0), of_channel(1), of_channel(2), of_channel(3)});
      if (const int next = piece + kInFlight; next < kPieces)
        ptx::load_transposed_matrices(pairs, (source ^ next % 8 * 16) + next / 8 * from.kPanelBytes);
    }
  }

  Arriving arriving_;
  Ring<typename Kv::VTile, kTransposedStages> transposed_;
};

}  // namespace foveal::sm90
