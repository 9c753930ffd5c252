// Shuffles, votes and elections.
#pragma once

#include "kernels/tiles/store.cuh"
#include "params.h"

namespace foveal::test {

template <class Config>
struct Warp {
  using Params = WarpParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    const int value = params.values[ptx::thread_index()];
    WarpResults& results = params.results[ptx::thread_index()];
    results.elected[0] = static_cast<int>(ptx::elect_one());
    results.warp_index = ptx::warp_index();
    results.value_of_last_lane = ptx::value_of_lane(value, ptx::kWarpSize - 1);
    results.value_of_named_lane = ptx::value_of_lane(value, value % ptx::kWarpSize);
    for (int bit = 0; bit < 5; ++bit) {
      results.exchanged_words[bit] = ptx::exchange(static_cast<u32>(value), 1 << bit);
      results.exchanged_floats[bit] = ptx::exchange(static_cast<float>(value), 1 << bit);
    }
    results.quad_max = quad_max(static_cast<float>(value));
    results.quad_sum = quad_sum(static_cast<float>(value));
    for (int i = 0; i < 4; ++i) results.transposed[i] = 4 * value + i;
    transpose_in_quad(results.transposed);
    results.transposed_nibbles = transpose_nibbles(static_cast<u32>(value) * Params::kScramble);
    results.lanes_where = ptx::lanes_where(value % 3 == 0);
    results.any_lane = static_cast<int>(ptx::any_lane(value % 64 == 0));
    results.elected[1] = static_cast<int>(ptx::elect_one());
  }
};

}  // namespace foveal::test
