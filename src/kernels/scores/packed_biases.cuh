// Reads a packed pair bias.
#pragma once

#include "kernels/scores/packed_biases.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal::evoformer {

/// This thread's elements of the kColumns columns that begin with `squares`.
template <int kColumns, class Element>
FOVEAL_DEVICE Accumulator<kColumns> read_squares(const PairSquare<Element>* squares) {
  constexpr int kInPiece = PairSquare<Element>::kInPiece;
  Accumulator<kColumns> bias;
  FOVEAL_UNROLL
  for (int first = 0; first < kColumns / 2; first += kInPiece) {
    const void* piece = squares[first / 8].pieces[first % 8 / kInPiece][ptx::lane()];
    const auto words = *static_cast<const FourWords*>(piece);
    FOVEAL_UNROLL
    for (int i = 0; i < kInPiece; ++i) bias.values[first + i] = ptx::element_of<Element>(words, i);
  }
  return bias;
}

}  // namespace foveal::evoformer
