// Tiles of 16-bit elements in shared memory.
#pragma once

#include "kernels/ptx/matrix.cuh"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// Stored as panels of 64 columns. A panel's row is 128 bytes, and its 16-byte pieces are permuted by the row
/// number (the 128-byte swizzle), so that a row and a column of pieces are both free of bank conflicts.
template <class Element, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanelColumns = 64;
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0);

  Element storage[kPanels][kRows][kPanelColumns];

  [[nodiscard]] FOVEAL_DEVICE u32 address() const { return ptx::shared_address(storage); }

  /// A warp reads or writes the 16 rows from `first_row`, a multiple of 16.
  [[nodiscard]] FOVEAL_DEVICE Operand<Element, kColumns> read_rows(int first_row) const {
    Operand<Element, kColumns> operand;
    FOVEAL_UNROLL
    for (int block = 0; block < kColumns / 16; ++block) {
      ptx::load_matrices(operand.blocks[block], lane_address(first_row, block));
    }
    return operand;
  }

  /// Reads the 16 columns from `first_column` as if they were rows.
  [[nodiscard]] FOVEAL_DEVICE Operand<Element, kRows> read_columns(int first_column) const {
    const int lane = ptx::lane();
    const int piece = (first_column % kPanelColumns / 8 + lane / 8 % 2) ^ (lane % 8);
    const u32 top = address() + first_column / kPanelColumns * kPanelBytes +
                    (lane / 16 * 8 + lane % 8) * kRowBytes + piece * 16;
    Operand<Element, kRows> operand;
    FOVEAL_UNROLL
    for (int block = 0; block < kRows / 16; ++block) {
      ptx::load_transposed_matrices(operand.blocks[block], top + block * 16 * kRowBytes);
    }
    return operand;
  }

  FOVEAL_DEVICE void write_rows(int first_row, const Operand<Element, kColumns>& operand) {
    FOVEAL_UNROLL
    for (int block = 0; block < kColumns / 16; ++block) {
      ptx::store_matrices(lane_address(first_row, block), operand.blocks[block]);
    }
  }

 private:
  /// The piece of a 16x16 block whose address this lane supplies.
  [[nodiscard]] FOVEAL_DEVICE u32 lane_address(int first_row, int block) const {
    const int lane = ptx::lane();
    const int piece = (block % 4 * 2 + lane / 16) ^ (lane % 8);
    return address() + block / 4 * kPanelBytes + (first_row + lane % 16) * kRowBytes + piece * 16;
  }
};

}  // namespace foveal
