// Reads a bias from global memory, and adds up its gradient. `Bias` is its part of the configuration.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/scores/bias_sums.h"
#include "kernels/scores/place.cuh"
#include "kernels/scores/read_ahead.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal {

/// A bias that threads read where it lies, with any strides and any broadcast pattern. Positions past the end
/// read the last one, so that padding is never touched.
template <class Bias, int kColumns, bool kTransposed, bool kInPlace = Bias::kGiven && !Bias::kStaged>
class BiasInPlace {
 public:
  /// If it varies only by column, as a key bias does in the forward, the lanes load a share each and trade
  /// them. All lanes take part.
  FOVEAL_DEVICE void prepare(const BroadcastTensor& bias, const rules::Sequence& sequence, int head,
                             TilePlace<kTransposed> place) {
    if constexpr (kByColumn) {
      const Element* values = bias.head<Element>(sequence, head);
      const int last = (kTransposed ? sequence.queries : sequence.keys).length - 1;
      const Share own = ahead_.at(place.column, [&](int first_column) {
        Share share;
        FOVEAL_UNROLL
        for (int i = 0; i < kShare; ++i) {
          const int column = first_column + i / 2 * 2 * ptx::kWarpSize + 2 * ptx::lane() + i % 2;
          const Element value =
              values[lesser(column, last) * (kTransposed ? bias.strides.query : bias.strides.key)];
          share.values[i] = __builtin_bit_cast(Either<kSame<Element, float>, u32, unsigned short>, value);
        }
        return share;
      });
      columns_ = from_lanes(own);
    }
  }

  /// Returns a function of (half, slot).
  [[nodiscard]] FOVEAL_DEVICE auto read(const BroadcastTensor& bias, const rules::Sequence& sequence,
                                        int head, TilePlace<kTransposed> place) const {
    if constexpr (kByColumn) {
      return [words = columns_](int /*half*/, int slot) { return ptx::element_of<Element>(words, slot); };
    } else {
      return [&bias, place, values = bias.head<Element>(sequence, head),
              last_query = sequence.queries.length - 1,
              last_key = sequence.keys.length - 1](int half, int slot) {
        i64 offset = 0;
        if constexpr (Bias::kVariesByQuery)
          offset += lesser(place.query(half, slot), last_query) * bias.strides.query;
        if constexpr (Bias::kVariesByKey)
          offset += lesser(place.key(half, slot), last_key) * bias.strides.key;
        return ptx::widen(values[offset]);
      };
    }
  }

 private:
  using Element = typename Bias::Element;
  static constexpr bool kByColumn = Bias::kVariesByQuery == kTransposed && Bias::kVariesByKey != kTransposed;
  static constexpr int kShare = 2 * ceil_div(kColumns, 2 * ptx::kWarpSize);
  static constexpr int kPairWords = sizeof(Element) / 2;
  using Share = Vector<u32, kShare>;
  using Columns = Vector<u32, kColumns / 8 * kPairWords>;

  /// This thread's columns, in the order of their slots.
  FOVEAL_DEVICE static Columns from_lanes(const Share& share) {
    Columns words;
    FOVEAL_UNROLL
    for (int group = 0; group < kColumns / 8; ++group) {
      const u32* pair = share.values + group / 8 * 2;
      FOVEAL_UNROLL
      for (int i = 0; i < kPairWords; ++i) {
        const u32 own = kPairWords == 2 ? pair[i] : ptx::pick_bytes(pair[0], pair[1], 0x5410);
        words.values[group * kPairWords + i] =
            ptx::value_of_lane(static_cast<int>(own), group % 8 * 4 + lane_in_quad());
      }
    }
    return words;
  }

  Columns columns_;
  ReadAhead<Share, kColumns> ahead_;
};

template <class Bias, int kColumns, bool kTransposed>
class BiasInPlace<Bias, kColumns, kTransposed, false> {
 public:
  FOVEAL_DEVICE void prepare(const BroadcastTensor& /*bias*/, const rules::Sequence& /*sequence*/,
                             int /*head*/, TilePlace<kTransposed> /*place*/) {}
};

/// Takes a thread's four elements of eight columns of a transposed tile, and trades them for four adjacent
/// keys of one query. The lane that had key 4 * n + i gets element i of keys 4 * n to 4 * n + 3.
FOVEAL_DEVICE void gather_four_keys(float (&four)[4]) {
  FOVEAL_UNROLL
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = (row_in_warp() & bit) != 0;
    FOVEAL_UNROLL
    for (int n = 0; n < 2; ++n) {
      const int i = n * (3 - bit);
      const float received = ptx::exchange(upper ? four[i] : four[i + bit], 4 * bit);
      four[i] = upper ? received : four[i];
      four[i + bit] = upper ? four[i + bit] : received;
    }
  }
}

/// Adds a transposed tile to rows of `row_stride` floats. From Hopper on, one instruction adds four keys.
template <int kColumns>
FOVEAL_DEVICE void add_tile(const Accumulator<kColumns>& tile, float* plane, int row_stride, int queries,
                            int keys, TilePlace<true> place) {
#if __CUDA_ARCH__ >= 900
  const int key = place.key(row_in_warp() / 2 % 2, 0) - row_in_warp() % 4;
  const int first_query = place.query(0, 0) + row_in_warp() % 2;
  const int own_queries = key < keys ? queries - first_query : 0;
  float* sum = plane + i64{first_query} * row_stride + key;
  FOVEAL_UNROLL
  for (int column = 0; column < kColumns; column += 8, sum += i64{8} * row_stride) {
    const int slot = column / 4;
    float four[] = {tile(0, slot), tile(0, slot + 1), tile(1, slot), tile(1, slot + 1)};
    gather_four_keys(four);
    if (column < own_queries) ptx::add_four_to_global(sum, four);
  }
#else
  FOVEAL_UNROLL
  for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) {
    const int query = place.query(0, slot);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = place.key(half, 0);
      if (query < queries && key < keys)
        ptx::add_to_global(plane + i64{query} * row_stride + key, tile(half, slot));
    }
  }
#endif
}

/// An element of the sums always falls to the same thread of a block, so the order of additions is fixed if
/// only one block adds to it.
template <class Bias, int kColumns>
FOVEAL_DEVICE void add_bias_gradient(const Accumulator<kColumns>& grad_scores, const BiasSums& sums,
                                     const rules::Sequence& sequence, int head, TilePlace<true> place) {
  float* plane = sums.head(sequence, head);
  const int keys = sequence.keys.length;
  if constexpr (Bias::kSumsByQuery) {
    add_tile(grad_scores, plane, sums.shape.keys, sequence.queries.length, keys, place);
  } else {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float row_sum = 0;
      FOVEAL_UNROLL
      for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) row_sum += grad_scores(half, slot);
      row_sum = quad_sum(row_sum);
      if (lane_in_quad() == 0 && place.key(half, 0) < keys)
        ptx::add_to_global(plane + place.key(half, 0), row_sum);
    }
  }
}

}  // namespace foveal
