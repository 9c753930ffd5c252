// Copies a column mask into clean form and sums up each tile of keys. One warp takes one tile.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class /*EmptyConfig*/>
struct SummariseColumns {
  using Params = SummariseColumnsParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::ColumnMask& mask = params.mask;
    const u64 index = u64{blockIdx.x} * kWarps + ptx::warp_index();
    Unravel<u64> unravel{index};
    const int first_key = unravel(ceil_div(mask.keys, params.tile_keys)) * params.tile_keys;
    const u64 entry = unravel.rest;
    const int head = unravel(mask.heads);
    if (unravel.rest >= static_cast<u64>(mask.batches)) return;

    rules::ColumnBounds bounds;
    const int end = lesser(first_key + params.tile_keys, mask.keys);
#pragma unroll 4
    for (int key = first_key + ptx::lane(); key < end; key += ptx::kWarpSize) {
      const rules::HiddenQueries hidden =
          mask.hidden(params.origin, static_cast<int>(unravel.rest), head, key);
      params.tables.hidden[entry * mask.keys + key] = hidden;
      bounds.include(rules::ColumnBounds::of(hidden));
    }
    FOVEAL_UNROLL
    for (int bit = 1; bit < ptx::kWarpSize; bit *= 2) {
      const auto other = [&](Interval own) {
        return Interval{ptx::value_of_lane(own.begin, ptx::lane() ^ bit),
                        ptx::value_of_lane(own.end, ptx::lane() ^ bit)};
      };
      bounds.include({.always = {other(bounds.always[0]), other(bounds.always[1])},
                      .ever = {other(bounds.ever[0]), other(bounds.ever[1])}});
    }
    if (ptx::lane() == 0) params.tables.bounds[index] = bounds;
  }
};

}  // namespace foveal::passes
