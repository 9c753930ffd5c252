// Products of one warp. The left factor is a few strips of 16 rows in registers, which share each read of the
// right factor. That is the part of a shared tile from (first_row, first_column), both multiples of 16.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/tiles/shared_tile.cuh"

namespace foveal {

/// c += a tile^T: the tile's rows become the result's columns.
template <int kStrips, int kColumns, class Element, int kDepth, class Tile>
FOVEAL_DEVICE void add_product_with_rows(Accumulator<kColumns>* c,
                                         const Operand<Element, kDepth> (&a)[kStrips], const Tile& tile,
                                         int first_row, int first_column) {
  FOVEAL_UNROLL
  for (int block = 0; block < kDepth / 16; ++block) {
    FOVEAL_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      u32 b[4];
      ptx::load_matrices(b, tile.lane_address_across(first_row + column, first_column / 16 + block));
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        ptx::mma<Element>(c[strip].group(column), a[strip].blocks[block], b[0], b[1]);
        ptx::mma<Element>(c[strip].group(column + 8), a[strip].blocks[block], b[2], b[3]);
      }
    }
  }
}

/// c += a tile.
template <int kStrips, int kColumns, class Element, int kDepth, class Tile>
FOVEAL_DEVICE void add_product_with_columns(Accumulator<kColumns>* c,
                                            const Operand<Element, kDepth> (&a)[kStrips], const Tile& tile,
                                            int first_row, int first_column) {
  FOVEAL_UNROLL
  for (int block = 0; block < kDepth / 16; ++block) {
    FOVEAL_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      u32 b[4];
      ptx::load_transposed_matrices(b,
                                    tile.lane_address(first_row + 16 * block, (first_column + column) / 16));
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        ptx::mma<Element>(c[strip].group(column), a[strip].blocks[block], b[0], b[1]);
        ptx::mma<Element>(c[strip].group(column + 8), a[strip].blocks[block], b[2], b[3]);
      }
    }
  }
}

}  // namespace foveal
