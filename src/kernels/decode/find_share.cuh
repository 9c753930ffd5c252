// Each block works out its own share from the lengths, so no planning kernel stands before the first load.
#pragma once

#include "kernels/decode/shares.h"
#include "kernels/ptx/numbers.cuh"

namespace foveal::decode {

/// The sum over this lane and those before it.
FOVEAL_DEVICE i64 running_sum(i64 value) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
    const i64 earlier = ptx::value_of_lane(value, ptx::lane() - distance);
    if (ptx::lane() >= distance) value += earlier;
  }
  return value;
}

template <class Config>
FOVEAL_DEVICE i64 line_length(const Params& params, i64 (&warp_sums)[Config::kWarps]) {
  const rules::Sequences& sequences = params.attention.sequences;
  i64 length = 0;
  for (int batch = ptx::thread_index(); batch < sequences.batch_size;
       batch += Config::kWarps * ptx::kWarpSize) {
    length += Demand<Config>(params.attention, params.deal, sequence_at<Config>(sequences, batch)).length();
  }
  length = running_sum(length);
  if (ptx::lane() == ptx::kWarpSize - 1) warp_sums[ptx::thread_index() / ptx::kWarpSize] = length;
  __syncthreads();
  length = 0;
  FOVEAL_UNROLL
  for (const i64 sum : warp_sums) length += sum;
  return length;
}

/// Calls visit(sequence, piece) in all threads, for each piece of a team's share.
template <class Config, class Visit>
FOVEAL_DEVICE void for_each_piece(const Params& params, const Share& share, Visit visit) {
  const rules::Sequences& sequences = params.attention.sequences;
  i64 passed = 0;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < sequences.batch_size; first += ptx::kWarpSize) {
    const bool exists = first + ptx::lane() < sequences.batch_size;
    const Demand<Config> own(params.attention, params.deal,
                             sequence_at<Config>(sequences, exists ? first + ptx::lane() : first));
    const i64 length = exists ? own.length() : 0;
    const i64 start = passed + running_sum(length) - length;
    passed = ptx::value_of_lane(start + length, ptx::kWarpSize - 1);
    FOVEAL_NO_UNROLL
    for (u32 left = ptx::lanes_where(exists && own.concerns(share, start)); left != 0; left &= left - 1) {
      const int lane = ptx::first_lane(left);
      const rules::Sequence sequence = sequence_at<Config>(sequences, first + lane);
      Demand<Config>(params.attention, params.deal, sequence)
          .for_each_piece(share, ptx::value_of_lane(start, lane),
                          [&](const Piece& piece) { visit(sequence, piece); });
    }
  }
}

}  // namespace foveal::decode
