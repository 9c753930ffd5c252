// Finds the class of each tile of a dense mask, in the mask's own shape. One block takes one tile. It also
// packs a partial tile into bits, in the order in which the attention kernel's threads will want them.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class /*EmptyConfig*/>
struct ClassifyDense {
  using Params = ClassifyDenseParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    __shared__ Bits bits;
    ptx::follow_previous_kernel();
    const rules::BroadcastShape& shape = params.shape;
    const rules::BroadcastStrides& strides = params.mask.strides;
    Unravel<u32> unravel{blockIdx.x};
    const int first_key = unravel(ceil_div(shape.keys, params.tile_keys)) * params.tile_keys;
    const int first_query = unravel(ceil_div(shape.queries, params.tile_queries)) * params.tile_queries;
    const int head = unravel(shape.heads);
    const int inner = unravel(shape.inner);
    const auto* tile =
        params.mask.head<unsigned char>({.outer = unravel(shape.outer), .inner = inner}, head) +
        first_query * strides.query + first_key * strides.key;
    // An axis that is broadcast fills the tile.
    const int queries =
        strides.query == 0 ? params.tile_queries : lesser(params.tile_queries, shape.queries - first_query);
    const int keys = strides.key == 0 ? params.tile_keys : lesser(params.tile_keys, shape.keys - first_key);

    bool visible = false;
    bool hidden = false;
    const int key = ptx::thread_index() % kPieces * kPiece;
    const auto query_of = [](int round) {
      return ptx::thread_index() / kPieces + round * (kMostRows / kRounds);
    };
    const auto count_in = [&](int round) {
      return query_of(round) < queries ? clamped(keys - key, 0, kPiece) : 0;
    };
    const auto flags_of = [&](int round) {
      return tile + query_of(round) * strides.query + key * strides.key;
    };
    const auto is_vector = [&](int round) {
      return strides.key == 1 && count_in(round) == kPiece &&
             reinterpret_cast<u64>(flags_of(round)) % kPiece == 0;
    };
    FourWords vectors[kRounds] = {};
    FOVEAL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (is_vector(round)) vectors[round] = *reinterpret_cast<const FourWords*>(flags_of(round));
    }
    FOVEAL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const u32 piece = is_vector(round) ? as_bits(vectors[round])
                                         : read_bits(flags_of(round), strides.key, count_in(round));
      visible |= piece != 0, hidden |= piece != ptx::low_bits(count_in(round));
      bits[query_of(round)].values[key / kPiece] = piece;
    }
    const bool any_visible = __syncthreads_or(static_cast<int>(visible)) != 0;
    const bool any_hidden = __syncthreads_or(static_cast<int>(hidden)) != 0;
    if (params.visible_slots != nullptr) pack(params, bits, any_visible && any_hidden);
    if (ptx::thread_index() != 0) return;
    params.classes[blockIdx.x] = !any_visible ? rules::TileClass::hidden
                                 : any_hidden ? rules::TileClass::partial
                                              : rules::TileClass::whole;
  }

 private:
  static constexpr int kMostRows = 128;
  static constexpr int kPiece = 16;
  static constexpr int kPieces = kMostRows / kPiece;
  static constexpr int kRounds = kMostRows * kPieces / kThreads;
  /// A bit for each key of each query.
  using Bits = Vector<unsigned short, kPieces>[kMostRows];

  FOVEAL_DEVICE static u32 as_bits(const FourWords& flags) {
    u32 piece = 0;
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      // The top bit of each byte that is not 0. The product gathers those four.
      const u32 set = (flags.values[i] | ((flags.values[i] & 0x7f7f7f7f) + 0x7f7f7f7f)) & 0x80808080;
      piece |= set * 0x00204081 >> 28 << 4 * i;
    }
    return piece;
  }

  FOVEAL_DEVICE static u32 read_bits(const unsigned char* flags, i64 stride, int count) {
    u32 piece = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) piece |= (flags[i * stride] != 0 ? 1U : 0U) << i;
    return piece;
  }

  /// See PackedSlots. Only a partial tile's words count, but any tile's may be read ahead.
  FOVEAL_DEVICE static void pack(const Params& params, const Bits& bits, bool partial) {
    const int words = 4 * (params.owns_keys ? params.tile_keys : params.tile_queries);
    for (int i = ptx::thread_index(); i < words; i += kThreads) {
      const int row = i / 4;
      const int first_column = i % 4 * 2;
      u32 slots = 0;
      if (partial && params.owns_keys) {
#pragma unroll 4
        for (int slot = 0; slot < params.tile_queries / 4; ++slot)
          slots |= (bits[slot / 2 * 8 + first_column + slot % 2].values[row / kPiece] >> row % kPiece & 1U)
                   << slot;
      } else if (partial) {
        const auto of_row = __builtin_bit_cast(FourWords, bits[row]);
        // Two bits of each byte. The product gathers those eight.
        FOVEAL_UNROLL
        for (int n = 0; n < 4; ++n)
          slots |= (of_row.values[n] >> first_column & 0x03030303) * 0x01041040 >> 24 << 8 * n;
      }
      params.visible_slots[i64{blockIdx.x} * words + i] = slots;
    }
  }
};

}  // namespace foveal::passes
