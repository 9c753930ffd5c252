// Sums over very many rows, in two levels.
//
// The tensor cores truncate every product to the precision of the accumulator that it is added to, so a sum
// of n rows comes out low by up to n * 2^-27 of itself. After each chunk of rows, the accumulator's leading
// bits therefore move to a carry in memory:
//
//   total = carry + accumulator      carry = bf16(total)      accumulator = total - carry
//
// That loses nothing, and the next chunk adds to a small number.
#pragma once

#include "kernels/ptx/streaming.cuh"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// A loop over tiles of kTileRows, whose chunks count back from its last step.
template <int kTileRows, int kRowsInChunk = kChunkRows>
struct Progress {
  /// A power of two.
  static constexpr u32 kChunkSteps = [] {
    u32 steps = 1;
    while (2 * steps * kTileRows <= kRowsInChunk) steps *= 2;
    return steps;
  }();

  int steps;
  /// The steps whose products are not yet in the accumulator.
  int left;

  /// A cheaper test than `ends_chunk`, for a main loop to ask first.
  [[nodiscard]] FOVEAL_DEVICE bool may_end_chunk() const { return left % kChunkSteps == 0; }
  /// A loop of one chunk has nothing to carry.
  [[nodiscard]] FOVEAL_DEVICE bool ends_chunk() const { return may_end_chunk() && steps > int{kChunkSteps}; }
  /// At the end of a chunk: whether one came before it, and whether one follows.
  [[nodiscard]] FOVEAL_DEVICE bool has_carry() const { return steps - left > int{kChunkSteps}; }
  [[nodiscard]] FOVEAL_DEVICE bool goes_on() const { return left > 0; }
};

/// Room in a thread's local memory, where it costs no register. It must be a variable of its own, or whatever
/// holds it would move there too.
template <int kPieces>
class LocalPieces {
 public:
  [[nodiscard]] FOVEAL_DEVICE FourWords read(int index) const { return ptx::read_local(pieces_, index); }
  FOVEAL_DEVICE void write(int index, const FourWords& piece) { ptx::write_local(pieces_, index, piece); }

 private:
  FourWords pieces_[kPieces];
};

/// A piece holds a thread's part of 16 columns.
template <int kColumns>
using Carry = LocalPieces<kColumns / 16>;

/// Call after every step. After the last one, `sum` is the total. `room` is a Carry, or reads and
/// writes like one. `factors` are what the rows of `sum` have been multiplied by since the last chunk.
template <class Room, int kColumns, class Progress>
FOVEAL_DEVICE void carry_over(Room& room, Accumulator<kColumns>& sum, Progress progress,
                              const float (&factors)[2] = {1, 1}) {
  if (!progress.ends_chunk()) return;
  if (progress.has_carry()) {
    FOVEAL_UNROLL
    for (int index = 0; index < kColumns / 16; ++index) {
      const FourWords carry = room.read(index);
      float* values = sum.group(16 * index);
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) values[i] += ptx::element_of<bf16>(carry, i) * factors[i / 2 % 2];
    }
  }
  if (progress.goes_on()) {
    FOVEAL_UNROLL
    for (int index = 0; index < kColumns / 16; ++index) {
      FourWords carry;
      float* values = sum.group(16 * index);
      FOVEAL_UNROLL
      for (int i = 0; i < 8; i += 2) carry.values[i / 2] = ptx::pack<bf16>(values[i], values[i + 1]);
      room.write(index, carry);
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) values[i] -= ptx::element_of<bf16>(carry, i);
    }
  }
}

}  // namespace foveal
