// One warp copies a tile asynchronously, multiplies by it both ways round, and adds the results to memory.
#pragma once

#include "block.cuh"
#include "kernels/tiles/copy_ring.cuh"
#include "kernels/tiles/warp_product.cuh"

namespace foveal::test {

template <class Config>
struct WarpProduct {
  using Params = WarpProductParams;
  using Element = typename Config::Element;

  static constexpr int kSize = Params::kSize;
  static constexpr int kStages = 3;
  using Tile = SharedTile<Element, kSize, kSize>;

  FOVEAL_DEVICE static void run(const Params& params) {
    auto& tiles = shared_memory<Tile[kStages]>();
    poison(tiles);
    const Operand<Element, kSize> a[1] = {read_fragment<Operand<Element, kSize>>(params.a_fragments)};
    Accumulator<kSize> results[2] = {};
    const auto load = [&](int step, int stage) { load_row(tiles[stage], params, step); };
    start_copy_ring<kStages>(Params::kSteps, load);
    run_copy_ring<kStages>(Params::kSteps, load, [&](int /*step*/, int stage) {
      add_product_with_rows(&results[0], a, tiles[stage], 0, 0);
      add_product_with_columns(&results[1], a, tiles[stage], 0, 0);
    });
    FOVEAL_UNROLL
    for (int i = 0; i < kSize; i += 4) {
      ptx::add_four_to_global(&params.sums[ptx::lane() * kSize + i],
                              results[i / (kSize / 2)].values + i % (kSize / 2));
    }
  }

 private:
  FOVEAL_DEVICE static void load_row(Tile& tile, const Params& params, int step) {
    const int row = ptx::lane();
    for (int column = 0; column < kSize; column += 8) {
      const u32 place = tile.address() + Tile::piece_offset(row, column / 8);
      const unsigned short* source = &params.b[(step * kSize + row) * kSize + column];
      if (step + 1 < Params::kSteps) {
        ptx::copy_piece(place, source);
      } else {
        ptx::copy_piece_or_zeros(place, source, row < Params::kRowsInLastStep);
      }
    }
  }
};

}  // namespace foveal::test
