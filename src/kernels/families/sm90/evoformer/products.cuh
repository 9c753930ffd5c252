// Products with a further part, which spares Hopper's Evoformer kernels some work on each score.
#pragma once

#include "kernels/families/sm90/evoformer/items.cuh"

namespace foveal::sm90 {

/// Stands for channels 32 on of any 16 rows of V. It must lie after them.
struct alignas(1024) Ones {
  u32 pairs[16 * HeadRows<bf16>::kRowBytes / 4];

  static constexpr u32 kPair = 0x3f803f80;

  FOVEAL_DEVICE void fill() {
    if (threadIdx.x < sizeof(pairs) / sizeof(u32)) pairs[threadIdx.x] = kPair;
    ptx::fence_async_proxy();
  }
};

/// Addends as a factor. They have no swizzle, and their 8 columns stand for a product's other 8 too.
struct AddendsOperand {
  u32 address;

  FOVEAL_DEVICE explicit AddendsOperand(const evoformer::Addends& addends)
      : address(ptx::shared_address(&addends)) {}

  [[nodiscard]] FOVEAL_DEVICE u64 descriptor() const {
    constexpr u64 kRowGroupField = u64{8} << 32;
    return kRowGroupField | address / 16;
  }
};

/// Starts c = a b^T + the addends of each row and each column, for heads of 32.
template <class Element, class A, class B>
FOVEAL_DEVICE void multiply_and_add(Accumulator<64>& c, A a, B b, AddendsOperand rows,
                                    AddendsOperand columns) {
  using Product = ptx::Wgmma<64>;
  ptx::wgmma_fence();
  Product::from_shared<Element, false, false, false>(c.values, a.descriptor(0), b.descriptor(0));
  Product::from_shared<Element, true, false, false>(c.values, a.descriptor(1), b.descriptor(1));
  Product::from_shared<bf16, true, false, false>(c.values, rows.descriptor(), columns.descriptor());
  ptx::wgmma_commit();
}

/// Starts S = Q K^T + the addend of each key. Without kAddsBias, that only hides the keys past the end.
template <bool kAddsBias>
FOVEAL_DEVICE void multiply_keys(Accumulator<64>& scores, const Operand<bf16, 32>& q, const HeadRows<bf16>& k,
                                 const evoformer::Addends& addends) {
  using Product = ptx::Wgmma<64>;
  // This lane's two columns of each row, which pick b0 + b1 + b2, or e.
  constexpr u32 kFirstOnly = Ones::kPair >> 16;
  const int lane = lane_in_quad();
  const u32 pair = kAddsBias && lane == 0 ? Ones::kPair : lane == (kAddsBias ? 1 : 3) ? kFirstOnly : 0;
  Operand<bf16, 16> ones{{{pair, pair, 0, 0}}};
  fence_operand(ones);
  ptx::wgmma_fence();
  Product::from_registers<bf16, false, false>(scores.values, q.blocks[0], rows_of(k).descriptor(0));
  Product::from_registers<bf16, true, false>(scores.values, q.blocks[1], rows_of(k).descriptor(1));
  Product::from_registers<bf16, true, false>(scores.values, ones.blocks[0],
                                             AddendsOperand(addends).descriptor());
  ptx::wgmma_commit();
}

/// Starts (O, l) += P (V, 1).
FOVEAL_DEVICE void add_values(Accumulator<40>& out, Operand<bf16, 64>& p, const HeadRows<bf16>& v,
                              const Ones& ones) {
  fence_operand(out), fence_operand(p);
  ptx::wgmma_fence();
  // The ones are V's second panel, so a descriptor's distance between panels leads to them.
  const SharedOperand<bf16, 64, true, 0, HeadRows<bf16>::kRowBytes> values{v.address()};
  const u32 to_ones = (ptx::shared_address(&ones) - v.address()) / 16;
  FOVEAL_UNROLL
  for (int block = 0; block < 4; ++block) {
    const u32 distance = to_ones - block * HeadRows<bf16>::kRowBytes;
    ptx::Wgmma<40>::from_registers<bf16, true, true>(out.values, p.blocks[block],
                                                     values.descriptor(block) | distance << 16);
  }
  ptx::wgmma_commit();
}

}  // namespace foveal::sm90
