// Streams the keys and values that one query names.
#pragma once

#include "kernels/families/indexed/head_tile.cuh"
#include "kernels/families/indexed/mixed_keys.cuh"
#include "kernels/scores/key_scales.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal::indexed {

template <class Config>
struct ValueStages {
  SharedTile<typename Config::Element, Config::kTileKeys, greater(Config::kValueColumns, 16)>
      v[Config::kStages];
};

/// Lives in shared memory.
template <class Config>
class KeyStream : IfPresent<(Config::kValueColumns > 0), ValueStages<Config>> {
 public:
  using KeyTile = SharedTile<typename Config::Element, Config::kTileKeys, Config::kKeyColumns>;

  /// Multiplies the dot products with a step's tile of k by the scales of its keys.
  FOVEAL_DEVICE void scale_by_key(Accumulator<Config::kTileKeys>& dots, const KeyTile& k) const {
    if constexpr (Config::kTokenScales) k_scales_[&k - k_].apply(dots);
  }

  [[nodiscard]] FOVEAL_DEVICE static int steps(const Params& params) {
    return ceil_div(params.attention.key_indices.count, Config::kTileKeys);
  }

  /// Calls use(keys, tile of k, tile of v) for each step that has a key, and then finish(steps left) for
  /// every step. `keys` holds the position of each row, or -1 for a row of zeros. Earlier copies have landed
  /// by then.
  template <class Use, class Finish>
  FOVEAL_DEVICE void for_each_step(const Params& params, const HeadTile<Config>& work, Use use,
                                   Finish finish) {
    // An entry is read a step before its key, so that the two latencies do not add up.
    i64 entry = read_entry(params, work, 0);
    FOVEAL_NO_UNROLL
    for (int step = -1; step < steps(params); ++step) {
      const auto load_next = [&] {
        if (step + 1 < steps(params) && ptx::warp_index() < kLoadingWarps) {
          const i64 own = entry;
          entry = read_entry(params, work, step + 2);
          load(params, work, own, (step + 1) % Config::kStages);
        }
        ptx::commit_copies();
      };
      ptx::wait_copies<0>();
      __syncthreads();
      if constexpr (Config::kStages == 2) load_next();
      if (step >= 0) {
        const int stage = step % Config::kStages;
        if (ptx::any_lane(keys_[stage][ptx::lane() % Config::kTileKeys] >= 0))
          use(keys_[stage], k_[stage], values(stage));
        finish(steps(params) - step - 1);
      }
      if constexpr (Config::kStages == 1) {
        __syncthreads();
        load_next();
      }
    }
    // With no step, the copies of the block's own rows are still in flight.
    ptx::wait_copies<0>();
  }

 private:
  static_assert(Config::kTileKeys <= ptx::kWarpSize);
  static constexpr int kWarps = HeadTile<Config>::kWarps;
  static constexpr int kLoadingWarps = kWarps >= 4 ? 4 : kWarps >= 2 ? 2 : 1;
  /// The rows of a step that each of them fills.
  static constexpr int kCount = Config::kTileKeys / kLoadingWarps;

  [[nodiscard]] FOVEAL_DEVICE const auto& values(int stage) const {
    if constexpr (Config::kValueColumns > 0) {
      return this->v[stage];
    } else {
      return k_[stage];
    }
  }

  FOVEAL_DEVICE static int first_row() { return ptx::warp_index() * kCount; }

  FOVEAL_DEVICE static i64 read_entry(const Params& params, const HeadTile<Config>& work, int step) {
    const int slot = step * Config::kTileKeys + first_row() + ptx::lane() % kCount;
    const Attention& attention = params.attention;
    if (slot >= attention.key_indices.count) return -1;
    return Config::kTokenBlocks
               ? attention.mask.block_lists.key_index(work.sequence, work.heads.begin, work.query, slot)
               : attention.key_indices.at(work.sequence, work.query, work.key_head, slot);
  }

  FOVEAL_DEVICE void load(const Params& params, const HeadTile<Config>& work, i64 entry, int stage) {
    const Interval seen = band_of<Config>(params.attention, work.sequence).keys_of(work.query);
    const bool wanted = entry >= seen.begin && entry < seen.end;
    const auto key = static_cast<int>(entry);
    const KeyPlace<Config::kPaged> place =
        wanted ? KeyPlace<Config::kPaged>(params.attention, work.sequence, key, true)
               : KeyPlace<Config::kPaged>();
    if (entry >= work.sequence.keys.length || (wanted && !place.exists()))
      params.faults[work.sequence.batch] = params.state->out_of_range = 1;
    const int own_row = first_row() + ptx::lane();
    if (ptx::lane() < kCount) keys_[stage][own_row] = place.exists() ? key : -1;

    if constexpr (Config::kNarrowChannels > 0) {
      gather_mixed<Config, kCount>(k_[stage], first_row(), place, params, work.sequence, work.key_head);
    } else {
      fill<false>(k_[stage], params.k, place, work);
    }
    if constexpr (Config::kTokenScales) {
      const float of_k = token_scale(params.k_scales, place, work.sequence, work.key_head);
      if (ptx::lane() < kCount) k_scales_[stage].values[own_row] = of_k;
      fill<true>(this->v[stage], params.v, place, work,
                 token_scale(params.v_scales, place, work.sequence, work.key_head));
    } else if constexpr (Config::kValueColumns > 0) {
      fill<false>(this->v[stage], params.v, place, work);
    }
  }

  template <bool kScaled, class Element, int kRows, int kColumns>
  FOVEAL_DEVICE static void fill(SharedTile<Element, kRows, kColumns>& tile, const Rows& tensor,
                                 const KeyPlace<Config::kPaged>& place, const HeadTile<Config>& work,
                                 float own_scale = 1) {
    const auto* own = place.template in<typename Config::Cached>(tensor, work.sequence, work.key_head);
    if constexpr (Config::kQuantised) {
      // These rows pass through registers, so only a few go at once.
      constexpr int kAtOnce = lesser(kCount, kColumns <= 128 ? 32 : kColumns <= 256 ? 16 : 4);
      FOVEAL_NO_UNROLL
      for (int first = 0; first < kCount; first += kAtOnce) {
        const int source = first + ptx::lane() % kAtOnce;
        const float scale =
            ptx::as_float(ptx::value_of_lane(static_cast<int>(ptx::as_bits(own_scale)), source));
        gather_widened<kAtOnce, kScaled>(tile, first_row() + first, ptx::value_of_lane(own, source),
                                         tensor.width, scale);
      }
    } else if constexpr (Config::kPieceBytes == 0) {
      gather_elements<kCount>(tile, first_row(), own, tensor);
    } else {
      gather_rows<kCount, Config::kPieceBytes, ptx::Reuse::likely>(tile, first_row(), own, tensor.width);
    }
  }

  KeyTile k_[Config::kStages];
  KeyScales<Config::kTileKeys> k_scales_[Config::kStages];
  int keys_[Config::kStages][Config::kTileKeys];
};

template <class Memory, class Config>
FOVEAL_DEVICE Memory& shared_memory() {
  static_assert(sizeof(Memory) <= Config::kSharedBytes);
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Memory*>(bytes);
}

}  // namespace foveal::indexed
