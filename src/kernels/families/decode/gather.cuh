// Brings rows that may lie anywhere into a shared tile.
#pragma once

#include "kernels/ptx/async_copy.cuh"
#include "kernels/scores/attention.h"
#include "kernels/tiles/shared_tile.cuh"

namespace foveal::decode {

/// A warp fills kCount rows from `first_row`. Lane i supplies the start of row i, or null for zeros. Columns
/// past the tensor's width become zeros too. With kInPieces, which needs rows made of aligned pieces of 16
/// bytes, the copy is only begun.
template <int kCount, bool kInPieces, class Element, int kRows, int kColumns>
FOVEAL_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                               const Element* own_row, const Rows& tensor) {
  using Tile = SharedTile<Element, kRows, kColumns>;
  constexpr int kPieceColumns = 16 / sizeof(Element);
  // Eight lanes take one row of a panel.
  const int piece = ptx::lane() % 8;
#pragma unroll kInPieces ? kCount : 1
  for (int first = 0; first < kCount; first += 4) {
    const int row = first + ptx::lane() / 8;
    const Element* source = ptx::value_of_lane(own_row, row);
    if (kCount < 4 && row >= kCount) continue;
    const u32 address = tile.address() + Tile::piece_offset(first_row + row, piece);
#pragma unroll kInPieces ? Tile::kPanels : 1
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kPanelColumns + piece * kPieceColumns;
      if constexpr (kInPieces) {
        ptx::stream_piece_or_zeros(address + panel * Tile::kPanelBytes, source + column,
                                   source != nullptr && column < tensor.width);
      } else {
        Vector<Element, kPieceColumns> values{};
        FOVEAL_UNROLL
        for (int i = 0; i < kPieceColumns; ++i) {
          if (source != nullptr && column + i < tensor.width)
            values.values[i] = source[(column + i) * tensor.strides.channel];
        }
        tile.template at<decltype(values)>(first_row + row, column) = values;
      }
    }
  }
}

}  // namespace foveal::decode
