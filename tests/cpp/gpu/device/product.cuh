// Two warpgroups run wgmma at one width. Operands arrive ready laid out, so no other primitive is involved.
#pragma once

#include "block.cuh"
#include "kernels/families/sm90/mma.cuh"

namespace foveal::test {

template <class Config>
struct Product {
  using Params = ProductParams;
  using Element = typename Config::Element;

  static constexpr int kWidth = Config::kWidth;
  static constexpr int kDepth = Params::kDepth;
  static constexpr bool kColumnsOfB = Config::kColumnsOfB;

  struct Shared {
    SharedTile<Element, Params::kRows, kDepth> a;
    SharedTile<Element, kDepth, Params::kRows> a_transposed;
    SharedTile<Element, kColumnsOfB ? kDepth : Params::kStoredWidth,
               kColumnsOfB ? Params::kStoredWidth : kDepth>
        b;
  };

  FOVEAL_DEVICE static void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    copy_bytes(&shared.a, params.a_image, sizeof(shared.a));
    copy_bytes(&shared.a_transposed, params.a_transposed_image, sizeof(shared.a_transposed));
    copy_bytes(&shared.b, params.b_image, sizeof(shared.b));
    publish();
    if constexpr (kColumnsOfB) {
      multiply(params, shared, sm90::columns_of(shared.b, params.first));
    } else {
      multiply(params, shared, sm90::rows_of(shared.b, params.first));
    }
  }

 private:
  template <class B>
  FOVEAL_DEVICE static void multiply(const Params& params, const Shared& shared, B b) {
    const int form = ptx::block_index();
    const int first_row = ptx::warp_index() / 4 * sm90::kWarpgroupRows;
    auto* result = reinterpret_cast<Vector<float, 4>*>(
        params.results + Params::result_offset(kWidth, form, ptx::thread_index()));
    auto a = read_fragment<Operand<Element, kDepth>>(params.a_fragments);
    Accumulator<kWidth> c;
    FOVEAL_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) c.values[i] = Params::kInitial;
    if (form == 0) {
      sm90::mma_async(c, sm90::rows_of(shared.a, first_row), b);
      sm90::mma_wait(c);
    } else if (form == 1) {
      sm90::mma_async(c, sm90::columns_of(shared.a_transposed, first_row), b);
      sm90::mma_wait(c);
    } else if (form == 2) {
      sm90::mma_async(c, a, b);
      sm90::mma_wait(c);
    } else {
      sm90::mma_accumulate_async(c, a, b);
      sm90::mma_wait(c);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kWidth / 2; i += 4) {
      result[i / 4] = {{c.values[i], c.values[i + 1], c.values[i + 2], c.values[i + 3]}};
    }
  }
};

}  // namespace foveal::test
