// Biases come with any strides and lengths, and each is read many times. So they are first rewritten in the
// order in which warps want them. The pair bias's gradient makes the same trip backwards.
#pragma once

#include "kernels/families/evoformer/params.h"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/tiles/fragment.cuh"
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

/// The square that a warp of the grid works on.
struct SquarePlace {
  i64 index = i64{ptx::block_index()} * passes::kWarps + ptx::thread_index() / ptx::kWarpSize;
  Unravel<u64> unravel{static_cast<u64>(index)};
  int first_column;
  int first_row;

  FOVEAL_DEVICE explicit SquarePlace(const PackedPairs& pairs)
      : first_column(16 * unravel(PackedPairs::kSquaresInStrip)),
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
  bool{Config::kForHopper};   // It also makes the copies for Hopper's forward.
};

template <PackBiasesConfig Config>
struct PackBiases {
  using Params = PackParams;
  using Pair = typename Config::PairBias;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const i64 thread = i64{ptx::block_index()} * passes::kThreads + ptx::thread_index();
    if (thread < params.packed_key_bias.count() * kStepColumns) pack_key(params, thread);
    pack_square<false, false>(params, params.packed_pairs[0]);
    if (Config::kForHopper && thread == 0) *params.claimed = 0;
    pack_square<!Config::kForHopper, Config::kForHopper>(params, params.packed_pairs[1]);
    if (thread < params.pair_sums.count() * ptx::kWarpSize) {
      static_cast<Vector<float, 8>*>(params.pair_sums.data)[thread] = {};
    }
  }

 private:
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
    if constexpr (Config::kForHopper)
      reinterpret_cast<FourWords*>(params.key_terms)[index] = terms_of(value, params.per_scale);
  }

  FOVEAL_DEVICE static FourWords terms_of(float bias, float per_scale) {
    // Finite, or the rest would be NaN. Its exponential is 0 all the same.
    float rest = bias > kLargeBias ? ptx::infinity() : greater(bias * per_scale, -0x1p100F);
    float terms[3];
    FOVEAL_UNROLL
    for (float& term : terms) term = ptx::widen(ptx::narrow<bf16>(rest)), rest -= term;
    return {{ptx::pack<bf16>(terms[0], terms[1]), ptx::pack<bf16>(terms[2], 0), 0, 0}};
  }

  template <bool kOwnsKeys, bool kBounded>
  FOVEAL_DEVICE static void pack_square(const Params& params, const PackedPairs& packed) {
    SquarePlace place(packed);
    if (place.index >= packed.count()) return;
    const PlanePlace plane(packed.planes, place.unravel);
    const Pair* source = params.pair_bias.head<Pair>(plane.sequence, plane.head);
    const rules::BroadcastStrides& strides = params.pair_bias.strides;
    using Piece = Vector<Pair, PairSquare<Pair>::kInPiece>;
    Piece pieces[sizeof(Pair) / 2] = {};
    place.for_each<Pair>([&](int piece, int i, int row, int column) {
      const int query = kOwnsKeys ? column : row;
      const int key = kOwnsKeys ? row : column;
      if (query < params.queries && key < params.keys)
        pieces[piece].values[i] = source[query * strides.query + key * strides.key];
      if (Pair& value = pieces[piece].values[i]; kBounded && ptx::widen(value) > kLargeBias)
        value = ptx::narrow<Pair>(ptx::infinity());
    });
    auto& square = static_cast<PairSquare<Pair>*>(packed.data)[place.index];
    FOVEAL_UNROLL
    for (u32 i = 0; i < sizeof(Pair) / 2; ++i)
      *reinterpret_cast<Piece*>(square.pieces[i][ptx::lane()]) = pieces[i];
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
    SquarePlace place(sums);
    const PlanePlace plane({shape.outer, 1, shape.heads}, place.unravel);
    if (plane.sequence.outer >= shape.outer) return;

    const i64 in_plane = place.index % (sums.steps * sums.squares_in_step());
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
