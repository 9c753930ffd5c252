// Moves tiles between registers, shared memory and global memory.
#pragma once

#include "block.cuh"
#include "kernels/tiles/shared_tile.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::test {

template <class Config>
struct ReadAndWriteRows {
  using Params = SharedTileParams;

  static constexpr int kColumns = Params::kColumns;

  FOVEAL_DEVICE static void run(const Params& params) {
    auto& [source, target] = shared_memory<SharedTile<f16, Params::kRows, kColumns>[2]>();
    copy_bytes(&source, params.image, sizeof(source));
    poison(target);
    __syncthreads();
    const int first_row = ptx::warp_index() * kWarpRows;
    reinterpret_cast<Operand<f16, kColumns>*>(params.fragments_read)[ptx::thread_index()] =
        source.read_rows(first_row);
    target.write_rows(first_row, to_operand<f16>(read_fragment<Accumulator<kColumns>>(params.fragments)));
    __syncthreads();
    copy_bytes(params.image_written, &target, sizeof(target));
  }
};

template <class Config>
struct ReadColumns {
  using Params = ColumnsParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    auto& tile = shared_memory<SharedTile<typename Config::Element, Params::kRows, Params::kColumns>>();
    copy_bytes(&tile, params.image, sizeof(tile));
    __syncthreads();
    const auto operand = tile.read_columns(ptx::warp_index() * kWarpRows);
    auto& widened = reinterpret_cast<Accumulator<Params::kRows>*>(params.fragments)[ptx::thread_index()];
    widened.for_each([&](float& value, int half, int slot) { value = operand(half, slot); });
  }
};

template <class Config>
struct StoreFloats {
  using Params = StoreFloatsParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    auto& fours = shared_memory<float[Params::kThreads][4]>();
    poison(fours);
    __syncthreads();
    const auto four = read_fragment<Vector<float, 4>>(params.fragments);
    ptx::store_floats(ptx::shared_address(fours[Params::kThreads - 1 - ptx::thread_index()]), four.values);
    __syncthreads();
    copy_bytes(params.image, fours, sizeof(fours));
  }
};

template <class Config>
struct SlotsWithin {
  using Params = SlotsParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    const Interval columns = params.intervals[ptx::block_index()];
    u32* slots = params.slots + (i64{ptx::block_index()} * ptx::kWarpSize + ptx::lane()) * Params::kWidths;
    slots[0] = slots_within<Params::width(0)>(columns);
    slots[1] = slots_within<Params::width(1)>(columns);
    slots[2] = slots_within<Params::width(2)>(columns);
  }
};

template <class Config>
struct StoreRows {
  using Params = StoreParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    if (params.columns == 16) store<16>(params);
    if (params.columns == 80) store<80>(params);
    if (params.columns == 128) store<128>(params);
  }

 private:
  template <int kColumns>
  FOVEAL_DEVICE static void store(const Params& params) {
    const int row = params.first_row + ptx::warp_index() * kWarpRows + row_in_warp();
    store_rows<typename Config::Element>(params.tensor, params.sequence, params.sequence.queries, params.head,
                                         row, read_fragment<Accumulator<kColumns>>(params.fragments),
                                         params.first_column);
  }
};

}  // namespace foveal::test
