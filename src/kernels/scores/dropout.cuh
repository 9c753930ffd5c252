// Dropout's keep bits for a thread's part of a tile. Each lane draws one word for every 64 columns, and the
// lanes then trade bits, so no random number is drawn twice in either orientation.
#pragma once

#include "kernels/scores/place.cuh"
#include "rules/dropout.h"

namespace foveal {

template <int kColumns, bool kTransposed>
class KeptSlots {
 public:
  FOVEAL_DEVICE void draw(const rules::Dropout& dropout, TilePlace<kTransposed> place) {
    FOVEAL_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int first_column = place.column + 64 * i;
      if constexpr (kTransposed) {
        const int query = first_column + row_in_warp() / 2 * 16 + 2 * lane_in_quad() + row_in_warp() % 2;
        words_[i] = transpose_nibbles(dropout.word(query, place.row));
      } else {
        words_[i] = transpose_bytes_in_quad(dropout.word(place.row, first_column + 16 * lane_in_quad()));
      }
    }
  }

  /// Zeroes the elements that are dropped.
  FOVEAL_DEVICE void drop(Accumulator<kColumns>& tile) const {
    tile.for_each([&](float& value, int half, int slot) {
      // Byte b of a word belongs to its block b of 16 columns.
      const int across = slot / 2 % 2;
      const int bit =
          slot % 16 / 4 * 8 + slot % 2 * 4 + (kTransposed ? 2 * across + half : 2 * half + across);
      if ((words_[slot / 16] & (1U << bit)) == 0) value = 0;
    });
  }

 private:
  static constexpr int kWords = ceil_div(kColumns, 64);

  FOVEAL_DEVICE static u32 transpose_bytes_in_quad(u32 word) {
    word = ptx::pick_bytes(word, ptx::exchange(word, 1), (lane_in_quad() & 1) == 0 ? 0x6240 : 0x3715);
    return ptx::pick_bytes(word, ptx::exchange(word, 2), (lane_in_quad() & 2) == 0 ? 0x5410 : 0x3276);
  }

  u32 words_[kWords];
};

}  // namespace foveal
