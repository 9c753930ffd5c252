// Matrix products of whole tiles. A warpgroup starts a product, does something else, and waits for it.
#pragma once

#include "kernels/families/sm90/params.h"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/tiles/shared_tile.cuh"

namespace foveal::sm90 {

inline constexpr int kWarpsInGroup = ptx::kWarpgroupSize / ptx::kWarpSize;

/// A consumer thread's place in its block's tile.
struct WarpCoords {
  int warp;

  [[nodiscard]] FOVEAL_DEVICE int group() const { return warp / kWarpsInGroup; }
  [[nodiscard]] FOVEAL_DEVICE int group_row() const { return group() * kWarpgroupRows; }
  [[nodiscard]] FOVEAL_DEVICE int warp_row() const { return warp * kWarpRows; }
  [[nodiscard]] FOVEAL_DEVICE WarpCoords in_group() const { return {warp % kWarpsInGroup}; }
  [[nodiscard]] FOVEAL_DEVICE int row() const { return warp_row() + row_in_warp(); }
};

/// A shared tile as a factor of a product, which sums over kDepth of its columns, or rows if kTransposed.
template <class Element, int kDepth, bool kTransposed, int kPanelBytes, int kRowBytes = 128>
struct SharedOperand {
  static constexpr int kBlocks = kDepth / kBlockDepth<Element>;

  u32 address;

  /// Describes the summed elements of one wgmma.
  [[nodiscard]] FOVEAL_DEVICE u64 descriptor(int block) const {
    const u32 offset = kTransposed ? block * 16 * kRowBytes : block / 4 * kPanelBytes + block % 4 * 32;
    // Fields count 16 bytes: the start, the distance between panels, and between groups of 8 rows.
    constexpr u32 kPanelField = kPanelBytes / 16 << 16;
    constexpr u64 kRowGroupField = u64{8 * kRowBytes / 16} << 32;
    constexpr u64 kSwizzleField = u64{128 / kRowBytes} << 62;
    return kSwizzleField | kRowGroupField | (address / 16 + (kPanelField + offset / 16));
  }
};

/// The factor that contributes the tile's rows, from `first` on, to the result.
template <class Element, int kRows, int kColumns, int kRowBytes>
FOVEAL_DEVICE auto rows_of(const SharedTile<Element, kRows, kColumns, kRowBytes>& tile, int first = 0) {
  using Tile = SharedTile<Element, kRows, kColumns, kRowBytes>;
  return SharedOperand<Element, kColumns, false, Tile::kPanelBytes, kRowBytes>{tile.address() +
                                                                               first * Tile::kRowBytes};
}

/// The factor that contributes the tile's columns, from `first` (a multiple of 64) on.
template <class Element, int kRows, int kColumns, int kRowBytes>
FOVEAL_DEVICE auto columns_of(const SharedTile<Element, kRows, kColumns, kRowBytes>& tile, int first = 0) {
  using Tile = SharedTile<Element, kRows, kColumns, kRowBytes>;
  return SharedOperand<Element, kRows, true, Tile::kPanelBytes, kRowBytes>{tile.address() +
                                                                           first * (Tile::kPanelBytes / 64)};
}

/// For a factor that an earlier product has had. The compiler would keep that one's descriptors, which
/// overflow the uniform registers. This hides that they are the same.
template <class Factor>
FOVEAL_DEVICE Factor afresh(Factor factor) {
  return {static_cast<u32>(ptx::value_of_lane(static_cast<int>(factor.address), 0))};
}

template <int kColumns>
FOVEAL_DEVICE void fence_operand(Accumulator<kColumns>& tile) {
  FOVEAL_UNROLL
  for (int i = 0; i < kColumns / 2; ++i) ptx::fence_operand(tile.values[i]);
}

template <class Element, int kDepth, bool kTransposed, int... kLayout>
FOVEAL_DEVICE void fence_operand(const SharedOperand<Element, kDepth, kTransposed, kLayout...>& /*tile*/) {}

template <class Element, int kColumns>
FOVEAL_DEVICE void fence_operand(Operand<Element, kColumns>& tile) {
  FOVEAL_UNROLL
  for (int i = 0; i < 4 * tile.kBlocks; ++i) ptx::fence_operand(tile.blocks[i / 4][i % 4]);
}

namespace detail {

template <bool kAccumulate, int kWidth, class Element, int kDepthA, int kDepth, bool kTransposeB,
          int... kLayoutB>
FOVEAL_DEVICE void multiply_block(Accumulator<kWidth>& c, const Operand<Element, kDepthA>& a,
                                  SharedOperand<Element, kDepth, kTransposeB, kLayoutB...> b, int block) {
  ptx::Wgmma<kWidth>::template from_registers<Element, kAccumulate, kTransposeB>(c.values, a.blocks[block],
                                                                                 b.descriptor(block));
}

template <bool kAccumulate, int kWidth, class Element, int kDepth, bool kTransposeA, int... kLayoutA,
          bool kTransposeB, int... kLayoutB>
FOVEAL_DEVICE void multiply_block(Accumulator<kWidth>& c,
                                  SharedOperand<Element, kDepth, kTransposeA, kLayoutA...> a,
                                  SharedOperand<Element, kDepth, kTransposeB, kLayoutB...> b, int block) {
  ptx::Wgmma<kWidth>::template from_shared<Element, kAccumulate, kTransposeA, kTransposeB>(
      c.values, a.descriptor(block), b.descriptor(block));
}

/// The blocks from kFirst to kEnd. Without kAccumulate, the first of them overwrites c.
template <bool kAccumulate, int kFirst, int kEnd, int kWidth, class A, class B>
FOVEAL_DEVICE void multiply_blocks(Accumulator<kWidth>& c, const A& a, B b) {
  static_assert(A::kBlocks == kEnd && kEnd <= B::kBlocks);
  if constexpr (kFirst < kEnd) multiply_block<kAccumulate>(c, a, b, kFirst);
  FOVEAL_UNROLL
  for (int block = kFirst + 1; block < kEnd; ++block) multiply_block<true>(c, a, b, block);
}

template <bool kAccumulate, int kWidth, class A, class B>
FOVEAL_DEVICE void multiply(Accumulator<kWidth>& c, const A& a, B b) {
  ptx::wgmma_fence();
  multiply_blocks<kAccumulate, 0, B::kBlocks>(c, a, b);
  ptx::wgmma_commit();
}

}  // namespace detail

/// Starts c = a b. Nothing may touch c, or a register operand, until `mma_wait` has covered this product.
template <int kWidth, class A, class B>
FOVEAL_DEVICE void mma_async(Accumulator<kWidth>& c, const A& a, B b) {
  detail::multiply<false>(c, a, b);
}

/// Starts c = a b + d e, as one product.
template <int kWidth, class A, class B, class D, class E>
FOVEAL_DEVICE void mma_async(Accumulator<kWidth>& c, const A& a, B b, const D& d, E e) {
  ptx::wgmma_fence();
  detail::multiply_blocks<false, 0, B::kBlocks>(c, a, b);
  detail::multiply_blocks<true, 0, E::kBlocks>(c, d, e);
  ptx::wgmma_commit();
}

/// Starts c = a b, where `held` has the first blocks of `a` in registers.
template <int kWidth, class Held, class A, class B>
FOVEAL_DEVICE void mma_async(Accumulator<kWidth>& c, const Held& held, A a, B b) {
  ptx::wgmma_fence();
  detail::multiply_blocks<false, 0, Held::kBlocks>(c, held, b);
  detail::multiply_blocks<true, Held::kBlocks, B::kBlocks>(c, a, b);
  ptx::wgmma_commit();
}

/// Starts c += a b behind a product into c that may still be running.
template <int kWidth, class A, class B>
FOVEAL_DEVICE void mma_continue_async(Accumulator<kWidth>& c, const A& a, B b) {
  detail::multiply<true>(c, a, b);
}

/// Starts c += a b.
template <int kWidth, class A, class B>
FOVEAL_DEVICE void mma_accumulate_async(Accumulator<kWidth>& c, A& a, B b) {
  fence_operand(c);
  fence_operand(a);
  detail::multiply<true>(c, a, b);
}

/// The same by two instructions for each block, of which the first has 128 columns. ptxas refuses one whose
/// result has more registers than the kernel was launched with.
template <int kWidth, class A, class Element, int kDepth, int kPanelBytes>
FOVEAL_DEVICE void mma_accumulate_halves_async(Accumulator<kWidth>& c, A& a,
                                               SharedOperand<Element, kDepth, true, kPanelBytes> b) {
  static_assert(A::kBlocks == decltype(b)::kBlocks);
  fence_operand(c);
  fence_operand(a);
  ptx::wgmma_fence();
  FOVEAL_UNROLL
  for (int block = 0; block < b.kBlocks; ++block) {
    detail::multiply_block<true>(c.template columns<128>(0), a, b, block);
    detail::multiply_block<true>(c.template columns<kWidth - 128>(128), a,
                                 decltype(b){b.address + 2 * kPanelBytes}, block);
  }
  ptx::wgmma_commit();
}

/// Waits for all but the latest kStillRunning products, and hands their results back to the compiler.
template <int kStillRunning = 0, class... Results>
FOVEAL_DEVICE void mma_wait(Results&... results) {
  ptx::wgmma_wait<kStillRunning>();
  (fence_operand(results), ...);
}

}  // namespace foveal::sm90
