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
#pragma unroll 4
    for (int i = ptx::thread_index(); i < params.tile_queries * kPieces; i += kThreads) {
      const int query = i / kPieces;
      const int key = i % kPieces * kPiece;
      const int count = query < queries ? clamped(keys - key, 0, kPiece) : 0;
      const u32 piece = read_piece(tile + query * strides.query + key * strides.key, strides.key, count);
      visible |= piece != 0, hidden |= piece != ptx::low_bits(count);
      bits[query].values[i % kPieces] = piece;
    }
    const bool any_visible = __syncthreads_or(static_cast<int>(visible)) != 0;
    const bool any_hidden = __syncthreads_or(static_cast<int>(hidden)) != 0;
    if (any_visible && any_hidden && params.visible_slots != nullptr) pack(params, bits);
    if (ptx::thread_index() != 0) return;
    params.classes[blockIdx.x] = !any_visible ? rules::TileClass::hidden
                                 : any_hidden ? rules::TileClass::partial
                                              : rules::TileClass::whole;
  }

 private:
  static constexpr int kMostRows = 128;
  static constexpr int kPiece = 16;
  static constexpr int kPieces = kMostRows / kPiece;
  /// A bit for each key of each query.
  using Bits = Vector<unsigned short, kPieces>[kMostRows];

  FOVEAL_DEVICE static u32 read_piece(const unsigned char* flags, i64 stride, int count) {
    u32 piece = 0;
    if (stride == 1 && count == kPiece && reinterpret_cast<u64>(flags) % kPiece == 0) {
      const auto words = *reinterpret_cast<const FourWords*>(flags);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        // The top bit of each byte that is not 0. The product gathers those four.
        const u32 set = (words.values[i] | ((words.values[i] & 0x7f7f7f7f) + 0x7f7f7f7f)) & 0x80808080;
        piece |= set * 0x00204081 >> 28 << 4 * i;
      }
    } else {
      for (int i = 0; i < count; ++i) piece |= (flags[i * stride] != 0 ? 1U : 0U) << i;
    }
    return piece;
  }

  /// See MaskTables::visible_slots.
  FOVEAL_DEVICE static void pack(const Params& params, const Bits& bits) {
    const int words = 4 * (params.owns_keys ? params.tile_keys : params.tile_queries);
    for (int i = ptx::thread_index(); i < words; i += kThreads) {
      const int row = i / 4;
      const int first_column = i % 4 * 2;
      u32 slots = 0;
      if (params.owns_keys) {
#pragma unroll 4
        for (int slot = 0; slot < params.tile_queries / 4; ++slot)
          slots |= (bits[slot / 2 * 8 + first_column + slot % 2].values[row / kPiece] >> row % kPiece & 1U)
                   << slot;
      } else {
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
