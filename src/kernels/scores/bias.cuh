// Reads a bias from global memory, and adds up its gradient. `Bias` is its part of the configuration.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/scores/bias_sums.h"
#include "kernels/scores/place.cuh"
#include "kernels/scores/read_ahead.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal {

/// One head of a bias, with any strides. Positions past the end read the last one, so that padding is never
/// touched.
template <class Bias>
class BiasPlane {
 public:
  using Element = typename Bias::Element;

  FOVEAL_DEVICE BiasPlane(const BroadcastTensor& bias, const rules::Sequence& sequence, int head)
      : strides_(bias.strides),
        values_(bias.head<Element>(sequence, head)),
        last_query_(sequence.queries.length - 1),
        last_key_(sequence.keys.length - 1) {}

  /// Unsigned positions need fewer multiplications.
  [[nodiscard]] FOVEAL_DEVICE Element at(u32 query, u32 key) const {
    i64 offset = 0;
    if constexpr (Bias::kVariesByQuery) offset += lesser(query, last_query_) * strides_.query;
    if constexpr (Bias::kVariesByKey) offset += lesser(key, last_key_) * strides_.key;
    return values_[offset];
  }

 private:
  const rules::BroadcastStrides& strides_;
  const Element* values_;
  u32 last_query_;
  u32 last_key_;
};

/// Each thread loads the elements that it adds.
template <class Bias, bool kTransposed>
class BiasByElement {
 public:
  FOVEAL_DEVICE BiasByElement(const BroadcastTensor& bias, const rules::Sequence& sequence, int head)
      : bias_(bias), sequence_(sequence), head_(head) {}

  FOVEAL_DEVICE void prepare(TilePlace<kTransposed> /*place*/) {}

  /// Returns a function of (half, slot).
  [[nodiscard]] FOVEAL_DEVICE auto read(TilePlace<kTransposed> place) const {
    return [place, plane = BiasPlane<Bias>(bias_, sequence_, head_)](int half, int slot) {
      return ptx::widen(plane.at(place.query(half, slot), place.key(half, slot)));
    };
  }

  FOVEAL_DEVICE void move_past(TilePlace<kTransposed> /*place*/) {}

 private:
  const BroadcastTensor& bias_;
  const rules::Sequence& sequence_;
  int head_;
};

/// For a bias that varies only by column, as a key bias does in the forward. The lanes load a share each and
/// trade them.
template <class Bias, int kColumns, bool kTransposed>
class BiasByColumn {
 public:
  FOVEAL_DEVICE BiasByColumn(const BroadcastTensor& bias, const rules::Sequence& sequence, int head)
      : shares_({{bias, sequence, head}}) {}

  /// All lanes take part.
  FOVEAL_DEVICE void prepare(TilePlace<kTransposed> place) {
    const Share share = shares_.at(place.column);
    FOVEAL_UNROLL
    for (int group = 0; group < kColumns / 8; ++group) {
      const u32* pair = share.values + group / 8 * 2;
      FOVEAL_UNROLL
      for (int i = 0; i < kPairWords; ++i) {
        const u32 own = kPairWords == 2 ? pair[i] : ptx::pick_bytes(pair[0], pair[1], 0x5410);
        columns_.values[group * kPairWords + i] = ptx::value_of_quad(own, group % 8);
      }
    }
  }

  [[nodiscard]] FOVEAL_DEVICE auto read(TilePlace<kTransposed> /*place*/) const {
    return [words = columns_](int /*half*/, int slot) { return ptx::element_of<Element>(words, slot); };
  }

  FOVEAL_DEVICE void move_past(TilePlace<kTransposed> place) { shares_.move_past(place.column); }

 private:
  using Element = typename Bias::Element;
  static constexpr int kShare = 2 * ceil_div(kColumns, 2 * ptx::kWarpSize);
  static constexpr int kPairWords = sizeof(Element) / 2;
  using Share = Vector<u32, kShare>;

  struct ReadShare {
    BiasPlane<Bias> plane;

    FOVEAL_DEVICE Share operator()(int first_column) const {
      Share share;
      FOVEAL_UNROLL
      for (int i = 0; i < kShare; ++i) {
        const int column = first_column + i / 2 * 2 * ptx::kWarpSize + 2 * ptx::lane() + i % 2;
        share.values[i] =
            __builtin_bit_cast(Either<kSame<Element, float>, u32, unsigned short>, plane.at(column, column));
      }
      return share;
    }
  };

  ReadAhead<ReadShare, kColumns> shares_;
  /// This thread's, in the order of their slots.
  Vector<u32, kColumns / 8 * kPairWords> columns_;
};

template <class Bias, bool kTransposed>
concept VariesOnlyByColumn = Bias::kGiven && !Bias::kStaged && Bias::kVariesByQuery == kTransposed &&
                             Bias::kVariesByKey != kTransposed;

/// A bias that threads read where it lies. One that is absent or staged is never read.
template <class Bias, int kColumns, bool kTransposed>
using BiasInPlace = Either<VariesOnlyByColumn<Bias, kTransposed>, BiasByColumn<Bias, kColumns, kTransposed>,
                           BiasByElement<Bias, kTransposed>>;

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

/// Adds a transposed tile to rows of `row_stride` sums.
template <int kColumns, class Sum>
FOVEAL_DEVICE void add_tile(const Accumulator<kColumns>& tile, Sum* plane, int row_stride, int queries,
                            int keys, TilePlace<true> place) {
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
}

#if __CUDA_ARCH__ >= 900
/// From Hopper on, one instruction adds four floats.
template <int kColumns>
FOVEAL_DEVICE void add_tile(const Accumulator<kColumns>& tile, float* plane, int row_stride, int queries,
                            int keys, TilePlace<true> place) {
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
}
#endif

/// An element of the sums always falls to the same thread of a block, so the order of additions is fixed if
/// only one block adds to it.
template <class Bias, int kColumns>
FOVEAL_DEVICE void add_bias_gradient(const Accumulator<kColumns>& grad_scores, const BiasSums& sums,
                                     const rules::Sequence& sequence, int head, TilePlace<true> place) {
  auto* plane = sums.head<typename Bias::Sum>(sequence, head);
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
