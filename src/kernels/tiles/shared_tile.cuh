// Tiles in shared memory.
#pragma once

#include "kernels/ptx/matrix.cuh"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// Stored as panels whose rows are 128 bytes. A row's 16-byte pieces are permuted by the row
/// number (the 128-byte swizzle), so that a row and a column of pieces are both free of bank conflicts. A
/// tile that is only 64 bytes wide may have the 64-byte swizzle instead, in which two rows count as one.
template <class Element, int kRows, int kColumns, int kSwizzleBytes = 128>
struct alignas(1024) SharedTile {
  static constexpr int kRowBytes = kSwizzleBytes;
  static constexpr int kPanelColumns = kRowBytes / sizeof(Element);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0 &&
                (kRowBytes == 128 || (kRowBytes == 64 && kPanels == 1)));

  Element storage[kPanels][kRows][kPanelColumns];

  [[nodiscard]] FOVEAL_DEVICE u32 address() const { return ptx::shared_address(storage); }

  [[nodiscard]] FOVEAL_DEVICE static u32 piece_offset(u32 row, u32 piece) {
    return piece / 8 * kPanelBytes + row * kRowBytes +
           (piece ^ row / (128 / kRowBytes)) % (kRowBytes / 16) * 16;
  }

  /// The columns from `first` on, which starts a panel, as a tile of their own.
  template <int kWidth>
  [[nodiscard]] FOVEAL_DEVICE const auto& columns(u32 first) const {
    return *reinterpret_cast<const SharedTile<Element, kRows, kWidth>*>(storage[first / kPanelColumns]);
  }

  /// The elements from `column` on, which lie within one piece.
  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T& at(u32 row, u32 column) {
    const u32 byte = column * sizeof(Element);
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(storage) + piece_offset(row, byte / 16) + byte % 16);
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T at(u32 row, u32 column) const {
    return const_cast<SharedTile&>(*this).template at<T>(row, column);
  }

  /// The same within the 8x8 block at (first_row, first_column), both multiples of 8. With the lane's part
  /// kept apart, a few registers give the addresses in all blocks.
  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T& in_block(int first_row, u32 first_column, u32 row, u32 column) {
    const u32 byte = column * sizeof(Element);
    const u32 of_lane = piece_offset(row, byte / 16) + byte % 16;
    auto* top = reinterpret_cast<char*>(storage[first_column / kPanelColumns][first_row]);
    return *reinterpret_cast<T*>(top + (of_lane ^ first_column % kPanelColumns * u32{sizeof(Element)}));
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T in_block(int first_row, u32 first_column, u32 row, u32 column) const {
    return const_cast<SharedTile&>(*this).template in_block<T>(first_row, first_column, row, column);
  }

  /// A warp reads narrow elements, or writes 16-bit ones, in the 16 rows from `first_row`, a multiple of 16.
  [[nodiscard]] FOVEAL_DEVICE Operand<Element, kColumns> read_rows(int first_row) const {
    Operand<Element, kColumns> operand;
    FOVEAL_UNROLL
    for (int block = 0; block < operand.kBlocks; ++block) {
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

  template <int kWidth>
  FOVEAL_DEVICE void write_rows(int first_row, const Operand<Element, kWidth>& operand,
                                int first_column = 0) {
    FOVEAL_UNROLL
    for (int block = 0; block < kWidth / 16; ++block) {
#if __CUDA_ARCH__ >= 900
      ptx::store_matrices(lane_address(first_row, first_column / 16 + block), operand.blocks[block]);
#else
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        in_block<u32>(first_row + i % 2 * 8, first_column + 16 * block + i / 2 * 8, row_in_warp(),
                      2 * lane_in_quad()) = operand.blocks[block][i];
      }
#endif
    }
  }

  /// The address that this lane supplies to a matrix load or store of 16 rows by 32 bytes.
  [[nodiscard]] FOVEAL_DEVICE u32 lane_address(int first_row, int block) const {
    return block_address(first_row, block, ptx::lane() % 16, ptx::lane() / 16);
  }

  /// The same, but with the upper two matrices first, since a right factor needs them in adjacent registers.
  [[nodiscard]] FOVEAL_DEVICE u32 lane_address_across(int first_row, int block) const {
    const int lane = ptx::lane();
    return block_address(first_row, block, lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }

 private:
  /// What the warp shares stands apart from what a lane keeps, since an instruction can add the two.
  [[nodiscard]] FOVEAL_DEVICE u32 block_address(u32 first_row, u32 block, u32 row, u32 piece) const {
    const u32 of_warp = address() + block / 4 * kPanelBytes + first_row * kRowBytes;
    return of_warp + (piece_offset(row, piece) ^ block % 4 * 32);
  }
};

}  // namespace foveal
