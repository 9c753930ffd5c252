// The two kinds of product, for 16-bit elements and for fp32.
//
//   add_dots(scores, owned, tile)                 scores += owned tile^T
//   weights(scores)                               the form that `add_weighted` takes
//   add_weighted(sums, weights, tile, channel)    sums += weights tile, from that channel of the tile on
#pragma once

#include "kernels/tiles/warp_product.cuh"

namespace foveal::sm80 {

template <class Config, class Element = typename Config::Element>
struct Products {
  static constexpr int kStrips = Config::kStrips;

  template <int kColumns>
  using Weights = Operand<Element, kColumns>;

  template <int kColumns, class Owned, class Tile>
  FOVEAL_DEVICE static void add_dots(Accumulator<kColumns>* scores, const Owned& owned, const Tile& tile,
                                     int first_row = 0) {
    FOVEAL_UNROLL
    for (int block = 0; block < Owned::kDepth / 16; ++block) {
      Operand<Element, 16> a[kStrips];
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) owned.read(a[strip].blocks[0], strip, block);
      add_product_with_rows(scores, a, tile, first_row, 16 * block);
    }
  }

  template <int kColumns>
  FOVEAL_DEVICE static Weights<kColumns> weights(const Accumulator<kColumns>& scores) {
    return to_operand<Element>(scores);
  }

  template <int kWidth, int kColumns, class Tile>
  FOVEAL_DEVICE static void add_weighted(Accumulator<kWidth>* sums,
                                         const Weights<kColumns> (&weights)[kStrips], const Tile& tile,
                                         int first_channel) {
    add_product_with_columns(sums, weights, tile, 0, first_channel);
  }
};

/// TF32 keeps 11 of fp32's 24 bits. Each factor is split into a high and a low part, and three products give
/// back all but the last two bits. With Config::kTf32, the high parts are enough.
template <class Config>
struct Products<Config, float> {
  static_assert(Config::kStrips == 1);

  template <int kColumns>
  using Weights = Accumulator<kColumns>;

  template <int kColumns, class Owned, class Tile>
  FOVEAL_DEVICE static void add_dots(Accumulator<kColumns>* scores, const Owned& owned, const Tile& tile) {
#pragma unroll 4
    for (int block = 0; block < Owned::kDepth / 8; ++block) {
      u32 words[4];
      owned.read(words, 0, block);
      const Parts<4> a(words);
      FOVEAL_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        ptx::load_matrices(words, tile.lane_address_across(column, block));
        add_product(scores->group(column), a, Parts<2>(words));
        add_product(scores->group(column + 8), a, Parts<2>(words + 2));
      }
    }
  }

  template <int kColumns>
  FOVEAL_DEVICE static Weights<kColumns> weights(const Accumulator<kColumns>& scores) {
    return scores;
  }

  /// A lane holds the weights of two adjacent rows of the tile, where the product expects rows four apart.
  /// The order of a sum is free, so the tile is read to match.
  template <int kWidth, int kColumns, class Tile>
  FOVEAL_DEVICE static void add_weighted(Accumulator<kWidth>* sums, const Weights<kColumns> (&weights)[1],
                                         const Tile& tile, int first_channel) {
    FOVEAL_UNROLL
    for (int slot = 0; slot < Weights<kColumns>::kSlots; slot += 2) {
      u32 words[4];
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i)
        words[i] = static_cast<u32>(__float_as_int(weights[0](i % 2, slot + i / 2)));
      const Parts<4> a(words);
      FOVEAL_UNROLL
      for (int channel = 0; channel < kWidth; channel += 8) {
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i)
          words[i] = tile.template at<u32>(column_of(slot + i), first_channel + channel + row_in_warp());
        add_product(sums->group(channel), a, Parts<2>(words));
      }
    }
  }

 private:
  template <int kCount>
  struct Parts {
    u32 high[kCount];
    u32 low[kCount];

    FOVEAL_DEVICE explicit Parts(const u32* words) {
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const float value = __int_as_float(static_cast<int>(words[i]));
        high[i] = ptx::round_to_tf32(value);
        low[i] = static_cast<u32>(__float_as_int(value - __int_as_float(static_cast<int>(high[i]))));
      }
    }
  };

  FOVEAL_DEVICE static void add_product(float* sums, const Parts<4>& a, const Parts<2>& b) {
    if constexpr (Config::kTf32) {
      ptx::mma_tf32(sums, a.high, b.high);
    } else {
      // The tensor cores round towards zero, which would build up over a long sum, so that is kept outside.
      float terms[4] = {};
      // Where keys are rows the factors change places, yet a score must come out with the same bits.
      ptx::mma_tf32(terms, Config::kOwnsKeys ? a.high : a.low, Config::kOwnsKeys ? b.low : b.high);
      ptx::mma_tf32(terms, Config::kOwnsKeys ? a.low : a.high, Config::kOwnsKeys ? b.high : b.low);
      ptx::mma_tf32(terms, a.high, b.high);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += terms[i];
    }
  }
};

}  // namespace foveal::sm80
