// Copies between any two layouts, converting the element type. Channels that the source lacks become zeros.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class Config>
concept CopyRowsConfig = requires {
  typename Config::Source;       // The dtype that it reads.
  typename Config::Destination;  // The dtype that it writes.
};

template <CopyRowsConfig Config>
struct CopyRows {
  using Params = CopyRowsParams;
  using Source = typename Config::Source;
  using Destination = typename Config::Destination;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Extent& extent = params.extent;
    Unravel<u64> unravel{u64{blockIdx.x} * kThreads + threadIdx.x};
    const int first_channel =
        unravel(ceil_div(params.destination.width, Params::kChannels)) * Params::kChannels;
    const int head = unravel(extent.heads);
    const int row = unravel(extent.rows);
    if (unravel.rest >= static_cast<u64>(extent.batch_size)) return;
    const int batch = static_cast<int>(unravel.rest);
    const rules::Sequence entry{.outer = batch / extent.inner_size, .inner = batch % extent.inner_size};

    const Source* source = params.source.row<Source>(entry, head, row);
    Destination* destination = params.destination.row<Destination>(entry, head, row);
    float values[Params::kChannels];
    FOVEAL_UNROLL
    for (int i = 0; i < Params::kChannels; ++i) {
      const int channel = first_channel + i;
      values[i] =
          channel < params.source.width ? ptx::widen(source[channel * params.source.strides.channel]) : 0;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < Params::kChannels; ++i) {
      const int channel = first_channel + i;
      if (channel >= params.destination.width) break;
      destination[channel * params.destination.strides.channel] = ptx::narrow<Destination>(values[i]);
    }
  }
};

}  // namespace foveal::passes
