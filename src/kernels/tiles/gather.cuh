// Brings rows that may lie anywhere into a shared tile.
//
// A warp fills kCount rows from `first_row`, which is a multiple of kCount or of 8. Lane i supplies the start
// of row i, or null for zeros. Columns past the tensor's width become zeros too.
#pragma once

#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/streaming.cuh"
#include "kernels/tiles/shared_tile.cuh"

namespace foveal {

/// Begins the copies. Rows must consist of aligned pieces of kPieceBytes: 4, 8 or 16.
template <int kCount, int kPieceBytes, ptx::Reuse kReuse, class Element, int kRows, int kColumns>
FOVEAL_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                               const Element* own_row, int width) {
  using Tile = SharedTile<Element, kRows, kColumns>;
  constexpr u32 kLanesInRow = Tile::kRowBytes / kPieceBytes;
  constexpr int kRowsAtOnce = ptx::kWarpSize / kLanesInRow;
  const u32 byte = ptx::lane() % kLanesInRow * kPieceBytes;
  static_assert(kCount < kRowsAtOnce || kCount % kRowsAtOnce == 0);
  const u32 own = ptx::lane() / kLanesInRow;
  const u32 present = ptx::lanes_where(own_row != nullptr) >> own;
  if constexpr (kCount < kRowsAtOnce) own_row = ptx::value_of_lane(own_row, own);
  if (kCount < kRowsAtOnce && own >= kCount) return;
  // The swizzle repeats every 8 rows, so all else is a constant offset or a constant to XOR with.
  const u32 top = tile.address() + first_row * Tile::kRowBytes;
  const u32 of_lane = own * Tile::kRowBytes + (byte ^ (kCount % 8 == 0 ? own : first_row + own) % 8 * 16);
  // This is their sum. If ptxas saw one, it might leave `top` in a uniform register, and it then encodes a
  // copy with a cache hint as an illegal instruction.
  const u32 first = ptx::opaque_xor(top, of_lane);
  FOVEAL_UNROLL
  for (int row = 0; row < kCount; row += kRowsAtOnce) {
    const Element* source = kCount < kRowsAtOnce ? own_row : ptx::value_of_lane(own_row, row + own);
    FOVEAL_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kPanelColumns + byte / sizeof(Element);
      ptx::copy_piece_or_zeros<kPieceBytes, kReuse>(
          (first ^ row % 8 * 16) + row * Tile::kRowBytes + panel * Tile::kPanelBytes, source + column,
          ((column < width ? present : 0) & 1U << row) != 0);
    }
  }
}

/// For rows of any layout. It is slow.
template <int kCount, class Element, int kRows, int kColumns>
FOVEAL_DEVICE void gather_elements(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                                   const Element* own_row, const Rows& tensor) {
  using Tile = SharedTile<Element, kRows, kColumns>;
  constexpr int kPieceColumns = 16 / sizeof(Element);
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kCount; first += 4) {
    const int row = first + ptx::lane() / 8;
    const Element* source = ptx::value_of_lane(own_row, row);
    if (kCount < 4 && row >= kCount) continue;
    FOVEAL_NO_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kPanelColumns + ptx::lane() % 8 * kPieceColumns;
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

/// 16 fp8 numbers make sizeof(Element) pieces of 16 bytes. This is one of them.
template <class Element, Fp8 Narrow>
FOVEAL_DEVICE FourWords widened(const FourWords& bytes, int piece) {
  FourWords wide;
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (kSame<Element, float>) {
      wide.values[i] =
          ptx::as_bits(ptx::unpack<f16>(ptx::widen_pair<f16, Narrow>(bytes.values[piece], i / 2), i % 2));
    } else {
      wide.values[i] = ptx::widen_pair<Element, Narrow>(bytes.values[2 * piece + i / 2], i % 2);
    }
  }
  return wide;
}

/// The e8m0 format, whose 0 is a subnormal float and whose 255 is NaN.
FOVEAL_DEVICE float power_of_two(u32 biased) {
  return ptx::as_float(biased << 23 | (biased == 0 || biased == 255 ? 1U << 22 : 0));
}

/// `widened` times a scale, rounded once to 16 bits.
template <class Element, Fp8 Narrow>
FOVEAL_DEVICE FourWords dequantised(const FourWords& bytes, int piece, float scale) {
  FourWords wide = widened<f16, Narrow>(bytes, piece);
  FOVEAL_UNROLL
  for (u32& pair : wide.values)
    pair = ptx::pack<Element>(ptx::unpack<f16>(pair, 0) * scale, ptx::unpack<f16>(pair, 1) * scale);
  return wide;
}

/// For rows of fp8 in aligned pieces of 16 bytes. They pass through registers, so this waits for them. If
/// `kScaled`, each is multiplied by the scale of the lane that found it.
template <int kCount, bool kScaled = false, class Element, int kRows, int kColumns, Fp8 Narrow>
FOVEAL_DEVICE void gather_widened(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                                  const Narrow* own_row, int width, float own_scale = 1) {
  constexpr int kPiecesInRow = kColumns / 16;
  constexpr int kRounds = ceil_div(kCount * kPiecesInRow, ptx::kWarpSize);
  const auto row_of = [](int round) { return (round * ptx::kWarpSize + ptx::lane()) / kPiecesInRow; };
  const auto column_in = [](int round) { return (round * ptx::kWarpSize + ptx::lane()) % kPiecesInRow * 16; };
  FourWords bytes[kRounds] = {};
  FOVEAL_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const Narrow* source = ptx::value_of_lane(own_row, row_of(round));
    if (row_of(round) < kCount && source != nullptr && column_in(round) < width)
      ptx::read_four_words(source + column_in(round), bytes[round].values);
  }
  FOVEAL_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const float scale =
        kScaled ? ptx::as_float(ptx::value_of_lane(static_cast<int>(ptx::as_bits(own_scale)), row_of(round)))
                : 1;
    if (row_of(round) >= kCount) continue;
    FOVEAL_UNROLL
    for (u32 piece = 0; piece < sizeof(Element); ++piece) {
      tile.template at<FourWords>(first_row + row_of(round),
                                  column_in(round) + piece * u32{16 / sizeof(Element)}) =
          kScaled ? dequantised<Element, Narrow>(bytes[round], piece, scale)
                  : widened<Element, Narrow>(bytes[round], piece);
    }
  }
}

}  // namespace foveal
