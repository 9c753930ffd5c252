// Biases come with any strides and lengths, and each is read many times. So they are first rewritten in the
// order in which warps want them. The pair bias's gradient makes the same trip backwards.
#pragma once

#include "kernels/families/evoformer/key_summary.cuh"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/scores/packed_biases.cuh"
#include "kernels/tiles/global_sums.cuh"

namespace foveal::evoformer {

/// The coordinates of a plane, from its index.
struct PlanePlace {
  int head;
  rules::Sequence sequence;

  FOVEAL_DEVICE PlanePlace(const Planes& planes, Unravel<u64>& unravel) : head(unravel(planes.heads)) {
    sequence.inner = unravel(planes.inner);
    sequence.outer = static_cast<int>(unravel.rest);
  }
};

FOVEAL_DEVICE i64 warp_in_grid() { return i64{ptx::block_index()} * passes::kWarps + ptx::warp_index(); }

/// The coordinates of a square, from its index.
struct SquarePlace {
  Unravel<u64> unravel;
  int first_column;
  int first_row;

  FOVEAL_DEVICE SquarePlace(const PackedPairs& pairs, i64 index)
      : unravel{static_cast<u64>(index)},
        first_column(16 * unravel(PackedPairs::kSquaresInStrip)),
        first_row(16 * unravel(greater(pairs.strips, 1))) {
    first_column += kStepColumns * unravel(greater(pairs.steps, 1));
  }

  /// Calls visit(piece, index in piece, row, column) for this lane's values.
  template <class Element, class Visit>
  FOVEAL_DEVICE void for_each(Visit visit) const {
    constexpr int kInPiece = PairSquare<Element>::kInPiece;
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      visit(i / kInPiece, i % kInPiece, first_row + row_in_warp() + i / 2 % 2 * 8,
            first_column + column_of(i / 4 * 2 + i % 2));
    }
  }
};

template <class Config>
concept PackBiasesConfig = requires {
  typename Config::KeyBias;   // The key bias's dtype.
  typename Config::PairBias;  // The pair bias's dtype.
  typename Config::Element;   // The dtype of Q and K.
};

template <PackBiasesConfig Config>
struct PackBiases {
  using Params = PackParams;
  using Pair = typename Config::PairBias;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    i64 task = warp_in_grid();
    if (task == 0 && ptx::lane() < 2 && params.summaries() > 0) params.tables.claimed[ptx::lane()] = 0;
    if (task < params.pair_sums.count())
      static_cast<Vector<float, 8>*>(params.pair_sums.data)[task * ptx::kWarpSize + ptx::lane()] = {};

    if (task < params.summaries()) return summarise(params, task);
    task -= params.summaries();
    if (task < params.runs_of_keys()) return pack_key(params, task * ptx::kWarpSize + ptx::lane());
    task -= params.runs_of_keys();
    const bool owns_keys = task >= params.packed_pairs[0].count();
    pack_square(params, owns_keys, owns_keys ? task - params.packed_pairs[0].count() : task);
  }

 private:
  FOVEAL_DEVICE static void summarise(const Params& params, i64 index) {
    Unravel<u64> unravel{static_cast<u64>(index)};
    const PlanePlace plane(params.summarised, unravel);
    const KeySummary found = KeySummariser<Config>(params, plane.sequence, plane.head).summarise();
    if (ptx::lane() == 0) params.tables.summaries[index] = found;
  }

  FOVEAL_DEVICE static void pack_key(const Params& params, i64 index) {
    const PackedKeyBias& packed = params.packed_key_bias;
    Unravel<u64> unravel{static_cast<u64>(index)};
    const int key = unravel(packed.steps * kStepColumns);
    const PlanePlace plane(packed.planes, unravel);
    float value = key < params.keys ? 0 : -ptx::infinity();
    if (key < params.keys && params.key_bias.data != nullptr) {
      const auto* row = params.key_bias.head<typename Config::KeyBias>(plane.sequence, plane.head);
      value = ptx::widen(row[key * params.key_bias.strides.key]);
    }
    packed.data[index / kStepColumns].values[QueryTerms<kStepColumns>::position(key % kStepColumns)] = value;
    if (Addends* addends = params.tables.key_addends; addends != nullptr) {
      // Finite, or its last terms would be NaN. No q . k overcomes bf16's lowest number.
      const float addend = clamped(value * params.per_scale, -0x1.fep127F, 0x1p100F);
      addends[index / kStepColumns].rows[key % kStepColumns] = key_addend(addend, key < params.keys);
    }
  }

  FOVEAL_DEVICE static void pack_square(const Params& params, bool owns_keys, i64 index) {
    const PackedPairs& packed = params.packed_pairs[owns_keys ? 1 : 0];
    if (index >= packed.count()) return;
    SquarePlace place(packed, index);
    const PlanePlace plane(packed.planes, place.unravel);
    const Pair* source = params.pair_bias.head<Pair>(plane.sequence, plane.head);
    const rules::BroadcastStrides& strides = params.pair_bias.strides;
    using Piece = Vector<Pair, PairSquare<Pair>::kInPiece>;
    Piece pieces[sizeof(Pair) / 2] = {};
    place.for_each<Pair>([&](int piece, int i, int row, int column) {
      const int query = owns_keys ? column : row;
      const int key = owns_keys ? row : column;
      if (query < params.queries && key < params.keys)
        pieces[piece].values[i] = source[query * strides.query + key * strides.key];
    });
    auto& square = static_cast<PairSquare<Pair>*>(packed.data)[index];
    FOVEAL_UNROLL
    for (u32 i = 0; i < sizeof(Pair) / 2; ++i)
      *reinterpret_cast<Piece*>(square.pieces[i][ptx::lane()]) = pieces[i];

    if (owns_keys || params.tables.large_rows == nullptr) return;
    u32 large = 0;
    place.for_each<Pair>([&](int piece, int i, int row, int /*column*/) {
      if (!(ptx::widen(pieces[piece].values[i]) <= kLargeBias))
        large |= FailedRows::bit(row % 8, 0, row / 8 % 2);
    });
    params.tables.large_rows[index / PackedPairs::kSquaresInStrip]
        .squares[index % PackedPairs::kSquaresInStrip] = ptx::or_in_warp(large);
  }
};

template <class Config>
concept UnpackPairGradientConfig = requires {
  typename Config::Result;  // The gradient's dtype.
};

/// A warp adds up one square's partial sums, in order, and stores it.
template <UnpackPairGradientConfig Config>
struct UnpackPairGradient {
  using Params = UnpackParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const PackedPairs& sums = params.sums;
    const rules::BroadcastShape& shape = params.shape;
    const i64 index = warp_in_grid();
    SquarePlace place(sums, index);
    const PlanePlace plane({shape.outer, 1, shape.heads}, place.unravel);
    if (plane.sequence.outer >= shape.outer) return;

    const i64 in_plane = index % (sums.steps * sums.squares_in_step());
    float totals[2][4] = {};
    for (int outer = plane.sequence.outer; outer < sums.planes.outer; outer += shape.outer) {
      for (int reduction_group = 0; reduction_group < sums.planes.inner; ++reduction_group) {
        for (int head = plane.head; head < sums.planes.heads; head += shape.heads) {
          const auto& square = sums.strip<float>(
              sums.planes.index({.outer = outer, .inner = reduction_group}, head), 0)[in_plane];
          FOVEAL_UNROLL
          for (int i = 0; i < 8; ++i) totals[i / 4][i % 4] += read_sums(square.pieces[i / 4]).values[i % 4];
        }
      }
    }
    Result* gradient = params.gradient.head<Result>(plane.sequence, plane.head);
    const rules::BroadcastStrides& strides = params.gradient.strides;
    place.for_each<float>([&](int piece, int i, int query, int key) {
      if (query < shape.queries && key < shape.keys)
        gradient[query * strides.query + key * strides.key] = ptx::narrow<Result>(totals[piece][i]);
    });
  }
};

}  // namespace foveal::evoformer
