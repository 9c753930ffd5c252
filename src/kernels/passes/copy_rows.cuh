// Copies between any two layouts, converting the element type. Channels that the source lacks become zeros.
// Widening fp8 applies its scales.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/search.cuh"
#include "rules/search.h"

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
    int head = params.fastest == Params::Axis::heads ? unravel(extent.heads) : 0;
    int row = params.fastest == Params::Axis::rows ? unravel(extent.rows) : 0;
    const int first_piece = unravel(params.threads_in_row());
    if (params.fastest != Params::Axis::heads) head = unravel(extent.heads);
    if (params.fastest != Params::Axis::rows) row = unravel(extent.rows);
    if (unravel.rest >= static_cast<u64>(extent.batch_size)) return;
    const int batch = static_cast<int>(unravel.rest);
    const rules::Sequence entry{
        .batch = batch, .outer = batch / extent.inner_size, .inner = batch % extent.inner_size};
    const auto first_channel = [&](int piece) {
      return (first_piece + piece * params.threads_in_row()) * Params::kChannels;
    };

    const Source* source = params.source.row<Source>(entry, head, row);
    Vector<Source, Params::kChannels> pieces[Params::kPieces] = {};
    FOVEAL_UNROLL
    for (int piece = 0; piece < Params::kPieces; ++piece) {
      const Source* from = source + first_channel(piece) * params.source.strides.channel;
      FOVEAL_UNROLL
      for (int i = 0; i < Params::kChannels; ++i, from += params.source.strides.channel) {
        if (i < params.source.width - first_channel(piece)) pieces[piece].values[i] = *from;
      }
    }
    Destination* destination = params.destination.row<Destination>(entry, head, row);
    const float scale = kScales ? scale_of(params, entry, head, row) : 1;
    FOVEAL_UNROLL
    for (int piece = 0; piece < Params::kPieces; ++piece)
      store(params, destination, first_channel(piece), pieces[piece], scale);
  }

 private:
  static constexpr bool kScales = Fp8<Source> && !Fp8<Destination>;

  FOVEAL_DEVICE static float scale_of(const Params& params, rules::Sequence entry, int head, int row) {
    if (params.boundaries.given() && params.scales.by_head.batch_stride != 0) {
      entry.batch = rules::last_batch_where(params.sequences,
                                            [&](int batch) { return params.boundaries[batch] <= row; });
    }
    return params.scales.at(entry, head, row);
  }

  FOVEAL_DEVICE static Destination convert(Source value, float scale) {
    if constexpr (Fp8<Destination>) {
      return value;
    } else if constexpr (kSame<Source, double>) {
      return ptx::narrow<Destination>(static_cast<float>(value));
    } else {
      return ptx::narrow<Destination>(kScales ? ptx::widen(value) * scale : ptx::widen(value));
    }
  }

  FOVEAL_DEVICE static void store(const Params& params, Destination* row, int first_channel,
                                  const Vector<Source, Params::kChannels>& piece, float scale) {
    const int count = params.destination.width - first_channel;
    Vector<Destination, Params::kChannels> converted;
    FOVEAL_UNROLL
    for (int i = 0; i < Params::kChannels; ++i) converted.values[i] = convert(piece.values[i], scale);
    if (params.stores_vectors) {
      using Words = Vector<u32, sizeof(converted) / 4>;
      if (count > 0) *reinterpret_cast<Words*>(row + first_channel) = __builtin_bit_cast(Words, converted);
      return;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < Params::kChannels; ++i) {
      if (i < count) row[(first_channel + i) * params.destination.strides.channel] = converted.values[i];
    }
  }
};

}  // namespace foveal::passes
