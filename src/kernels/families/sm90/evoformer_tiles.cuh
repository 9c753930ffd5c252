// The shared tiles of Hopper's Evoformer forward, and its two products. Their rows have 64 bytes, where those
// of tiles/shared_tile.cuh have 128.
#pragma once

#include "kernels/families/sm90/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/scores/packed_biases.cuh"

namespace foveal::sm90 {

/// 64 rows of 32 channels, with the 64-byte swizzle.
struct alignas(1024) HeadTile {
  static constexpr int kRowBytes = 64;

  bf16 storage[64][32];

  [[nodiscard]] FOVEAL_DEVICE u32 address() const { return ptx::shared_address(storage); }

  FOVEAL_DEVICE void load(const TileSource& source, TileOrigin origin, int first_row,
                          ptx::Mbarrier& barrier) {
    ptx::load_box(address(), source.map, barrier, 0, origin.row + first_row, origin.fine, origin.coarse);
  }

  /// A warp reads the 16 rows from `first_row`.
  [[nodiscard]] FOVEAL_DEVICE Operand<bf16, 32> read_rows(int first_row) const {
    const u32 row = first_row + ptx::lane() % 16;
    Operand<bf16, 32> operand;
    FOVEAL_UNROLL
    for (int block = 0; block < 2; ++block)
      ptx::load_matrices(operand.blocks[block],
                         address() + row * kRowBytes + ((2 * block + ptx::lane() / 16) ^ row / 2) % 4 * 16);
    return operand;
  }

  /// For a wgmma. The fields count 16 bytes: the start, how far the next 32 channels lie, and the next 8
  /// rows.
  FOVEAL_DEVICE static u64 descriptor(u32 fields) {
    constexpr u64 kSwizzle64 = u64{2} << 62;
    return kSwizzle64 | u64{8 * kRowBytes / 16} << 32 | fields;
  }
};

/// Stands for channels 32 on of any 16 rows of V. It must lie after them.
struct alignas(1024) Ones {
  u32 pairs[16 * HeadTile::kRowBytes / 4];

  static constexpr u32 kPair = 0x3f803f80;

  FOVEAL_DEVICE void fill() {
    if (threadIdx.x < sizeof(pairs) / sizeof(u32)) pairs[threadIdx.x] = kPair;
    ptx::fence_async_proxy();
  }
};

/// Starts S = Q K^T + 1 terms^T.
FOVEAL_DEVICE void multiply_keys(Accumulator<64>& scores, const Operand<bf16, 32>& q, const HeadTile& k,
                                 const evoformer::KeyTerms& terms) {
  using Product = ptx::Wgmma<64>;
  // The terms have no swizzle, and 8 of a product's 16 columns. They stand for the other 8 too, beside zeros.
  Operand<bf16, 16> eight_ones{{{Ones::kPair, Ones::kPair, 0, 0}}};
  constexpr u64 kRowGroupField = u64{8} << 32;
  fence_operand(eight_ones);
  ptx::wgmma_fence();
  Product::from_registers<bf16, false, false>(scores.values, q.blocks[0],
                                              HeadTile::descriptor(k.address() / 16));
  Product::from_registers<bf16, true, false>(scores.values, q.blocks[1],
                                             HeadTile::descriptor(k.address() / 16 + 2));
  Product::from_registers<bf16, true, false>(scores.values, eight_ones.blocks[0],
                                             kRowGroupField | ptx::shared_address(&terms) / 16);
  ptx::wgmma_commit();
}

/// Starts (O, l) += P (V, 1).
FOVEAL_DEVICE void add_values(Accumulator<40>& out, Operand<bf16, 64>& p, const HeadTile& v,
                              const Ones& ones) {
  fence_operand(out), fence_operand(p);
  ptx::wgmma_fence();
  const u32 first = v.address() / 16;
  const u32 fields = first + ((ptx::shared_address(&ones) / 16 - first) << 16);
  FOVEAL_UNROLL
  for (u32 block = 0; block < 4; ++block) {
    const u32 further = block * 16 * HeadTile::kRowBytes / 16;
    ptx::Wgmma<40>::from_registers<bf16, true, true>(
        out.values, p.blocks[block], HeadTile::descriptor(fields + further - (further << 16)));
  }
  ptx::wgmma_commit();
}

}  // namespace foveal::sm90
