// Copies between any two layouts, converting the element type. Channels that the source lacks become zeros.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/support/params.h"

namespace foveal::support {

template <class Config>
struct CopyRows {
  using Params = CopyRowsParams;
  using Source = typename Config::Source;
  using Destination = typename Config::Destination;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Extent& extent = params.extent;
    u64 index = u64{blockIdx.x} * kThreads + threadIdx.x;
    const auto peel = [&](int size) {
      const int coordinate = static_cast<int>(index % size);
      index /= size;
      return coordinate;
    };
    const int first_channel = peel(ceil_div(params.destination.width, Params::kChannels)) * Params::kChannels;
    const int head = peel(extent.heads);
    const int row = peel(extent.rows);
    if (index >= static_cast<u64>(extent.batch_size)) return;
    const int batch = static_cast<int>(index);
    const rules::Sequence entry{.outer = batch / extent.inner_size, .inner = batch % extent.inner_size};

    const Source* source = params.source.row<Source>(entry, head, row);
    Destination* destination = params.destination.row<Destination>(entry, head, row);
    float values[Params::kChannels];
    FOVEAL_UNROLL
    for (int i = 0; i < Params::kChannels; ++i) {
      const int channel = first_channel + i;
      values[i] = channel < params.source.width ? ptx::widen(source[channel * params.source.strides.channel]) : 0;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < Params::kChannels; ++i) {
      const int channel = first_channel + i;
      if (channel >= params.destination.width) break;
      destination[channel * params.destination.strides.channel] = ptx::narrow<Destination>(values[i]);
    }
  }
};

}  // namespace foveal::support
