// The two kinds of product, and the ways of their left factors through shared memory.
//
//   add_dots(scores, owned, tile, row)            scores += owned tile^T, from that row of the tile on
//   weights(scores)                               the form that `add_weighted` takes
//   add_weighted(sums, weights, tile, channel)    sums += weights tile, from that channel of the tile on
//   write(tile, row, column, scores)              stores 16 rows as weights
//   read_rows, read_columns(tile, first)          16 rows or columns of those, as a left factor
//
// This file has them for 16-bit elements, and float_products.cuh for fp32.
#pragma once

#include "kernels/families/sm80/float_products.cuh"
#include "kernels/tiles/warp_product.cuh"

namespace foveal::sm80 {

template <class Config, class Element = typename Config::Element>
struct Products {
  template <int kColumns>
  using Weights = Operand<Element, kColumns>;

  template <int kColumns, class Owned, class Tile>
  FOVEAL_DEVICE static void add_dots(Accumulator<kColumns>* scores, const Owned& owned, const Tile& tile,
                                     int first_row = 0) {
    FOVEAL_UNROLL
    for (int block = 0; block < Owned::kDepth / 16; ++block) {
      Operand<Element, 16> a[Config::kStrips];
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config::kStrips; ++strip) owned.read(a[strip].blocks[0], strip, block);
      add_product_with_rows(scores, a, tile, first_row, 16 * block);
    }
  }

  template <int kColumns>
  FOVEAL_DEVICE static Weights<kColumns> weights(const Accumulator<kColumns>& scores) {
    return to_operand<Element>(scores);
  }

  template <int kWidth, int kColumns, int kStrips, class Tile>
  FOVEAL_DEVICE static void add_weighted(Accumulator<kWidth>* sums,
                                         const Weights<kColumns> (&weights)[kStrips], const Tile& tile,
                                         int first_channel) {
    add_product_with_columns(sums, weights, tile, 0, first_channel);
  }

  template <class Tile, int kWidth>
  FOVEAL_DEVICE static void write(Tile& tile, int first_row, int first_column,
                                  const Accumulator<kWidth>& scores) {
    tile.write_rows(first_row, weights(scores), first_column);
  }

  template <class Tile>
  FOVEAL_DEVICE static auto read_rows(const Tile& tile, int first) {
    return tile.read_rows(first);
  }

  template <class Tile>
  FOVEAL_DEVICE static auto read_columns(const Tile& tile, int first) {
    return tile.read_columns(first);
  }
};

template <class Config>
struct Products<Config, float> : FloatProducts<Config> {};

}  // namespace foveal::sm80
