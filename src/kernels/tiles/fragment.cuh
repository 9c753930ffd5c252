// Tiles in registers, as the tensor cores lay them out. A warp holds 16 rows. Each quad of lanes holds two of
// them, 8 apart, and each lane of the quad holds two adjacent columns out of every eight.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/tiles/rows.h"

namespace foveal {

/// The upper of this thread's two rows, within its warp's 16.
FOVEAL_DEVICE int row_in_warp() { return ptx::lane() / 4; }
FOVEAL_DEVICE int lane_in_quad() { return ptx::lane() % 4; }

FOVEAL_DEVICE float quad_max(float value) {
  value = ptx::max(value, ptx::exchange(value, 1));
  return ptx::max(value, ptx::exchange(value, 2));
}

FOVEAL_DEVICE float quad_sum(float value) {
  value += ptx::exchange(value, 1);
  return value + ptx::exchange(value, 2);
}

FOVEAL_DEVICE float float_sum_in_warp(float value) {
  FOVEAL_UNROLL
  for (int bit = 1; bit < ptx::kWarpSize; bit *= 2) value += ptx::exchange(value, bit);
  return value;
}

/// The column of a thread's element number `slot` in either of its rows.
FOVEAL_DEVICE int column_of(int slot) { return slot / 2 * 8 + 2 * lane_in_quad() + slot % 2; }

/// An fp32 tile: the result of a product.
template <int kColumns>
struct Accumulator {
  /// A thread's elements in each of its two rows.
  static constexpr int kSlots = kColumns / 4;

  float values[2 * kSlots];

  FOVEAL_DEVICE float& operator()(int half, int slot) { return values[slot / 2 * 4 + half * 2 + slot % 2]; }
  FOVEAL_DEVICE float operator()(int half, int slot) const {
    return values[slot / 2 * 4 + half * 2 + slot % 2];
  }

  /// This thread's four elements of the eight columns from `first_column`.
  FOVEAL_DEVICE float* group(int first_column) { return values + first_column / 2; }

  /// The columns from `first` on, a multiple of 8, as a tile of their own.
  template <int kWidth>
  FOVEAL_DEVICE Accumulator<kWidth>& columns(int first) {
    return *reinterpret_cast<Accumulator<kWidth>*>(group(first));
  }

  template <int kWidth>
  [[nodiscard]] FOVEAL_DEVICE const Accumulator<kWidth>& columns(int first) const {
    return *reinterpret_cast<const Accumulator<kWidth>*>(values + first / 2);
  }

  /// Calls visit(element, half, slot); half 1 is the lower row.
  template <class Visit>
  FOVEAL_DEVICE void for_each(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kSlots; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  FOVEAL_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& value, int half, int /*slot*/) { value *= factors[half]; });
  }

  FOVEAL_DEVICE void scale(float factor) { scale_rows({factor, factor}); }
};

/// The elements that one instruction of a product sums over: 32 bytes of a row.
template <class Element>
inline constexpr int kBlockDepth = Fp8<Element> ? 32 : 16;

/// A narrow tile: the left operand of a product, in blocks of kBlockDepth columns.
template <class Element, int kColumns>
struct Operand {
  static constexpr int kBlocks = kColumns / kBlockDepth<Element>;

  u32 blocks[kBlocks][4];

  FOVEAL_DEVICE float operator()(int half, int slot) const {
    return ptx::unpack<Element>(blocks[slot / 4][slot % 4 / 2 * 2 + half], slot % 2);
  }
};

/// The two layouts agree, so one product's result feeds the next without leaving its thread.
template <class Element, int kColumns>
FOVEAL_DEVICE Operand<Element, kColumns> to_operand(const Accumulator<kColumns>& tile) {
  Operand<Element, kColumns> operand;
  FOVEAL_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    operand.blocks[i / 4][i % 4] = ptx::pack<Element>(tile.values[2 * i], tile.values[2 * i + 1]);
  }
  return operand;
}

/// An 8-bit operand wants four adjacent columns from a thread, where a result has two pairs that lie 8 apart.
/// A sum has no order, so they stay where they are, and the right operand must be permuted to match.
/// pack(four, half) gives the bytes of four elements.
template <int kColumns, class Pack>
FOVEAL_DEVICE Operand<e4m3, kColumns> to_fp8_operand(const Accumulator<kColumns>& tile, Pack pack) {
  Operand<e4m3, kColumns> operand;
  FOVEAL_UNROLL
  for (int i = 0; i < kColumns / 8; ++i) {
    const int half = i % 2;
    const int slot = i / 2 * 4;
    const float four[] = {tile(half, slot), tile(half, slot + 1), tile(half, slot + 2), tile(half, slot + 3)};
    operand.blocks[i / 4][i % 4] = pack(four, half);
  }
  return operand;
}

/// Takes the eight lanes that share a place in their quads as the rows of an 8x8 matrix of nibbles, and
/// transposes it.
FOVEAL_DEVICE u32 transpose_nibbles(u32 word) {
  FOVEAL_UNROLL
  for (int bit = 0; bit < 3; ++bit) {
    const int distance = 4 << bit;
    const u32 low = bit == 0 ? 0x0f0f0f0f : bit == 1 ? 0x00ff00ff : 0x0000ffff;
    const u32 other = ptx::exchange(word, distance);
    word = (ptx::lane() & distance) == 0 ? (word & low) | (other << distance & ~low)
                                         : (word & ~low) | (other >> distance & low);
  }
  return word;
}

/// Bit `slot` is set if that element's column lies in `columns`.
template <int kColumns>
FOVEAL_DEVICE u32 slots_within(Interval columns) {
  static_assert(Accumulator<kColumns>::kSlots <= 32);
  const auto slots_before = [](int column) {
    const int distance = clamped(column - 2 * lane_in_quad(), 0, kColumns);
    return ptx::low_bits(distance / 8 * 2 + lesser(distance % 8, 2));
  };
  return slots_before(columns.end) & ~slots_before(columns.begin);
}

}  // namespace foveal
