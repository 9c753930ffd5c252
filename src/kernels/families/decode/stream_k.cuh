// Each block works out its own range from the lengths, so no planning kernel stands before the first load.
#pragma once

#include "kernels/families/decode/split_kv.h"
#include "kernels/ptx/numbers.cuh"

namespace foveal::decode {

/// The sum over this lane and those before it.
template <class Position>
FOVEAL_DEVICE Position running_sum(Position value) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
    const Position earlier = ptx::value_of_lane(value, ptx::lane() - distance);
    if (ptx::lane() >= distance) value += earlier;
  }
  return value;
}

/// The length of the whole line. All of the block's threads take part.
template <class Config, class Position, int kWarps>
FOVEAL_DEVICE Position measure_line(const Params& params, Position (&warp_sums)[kWarps]) {
  Position length = 0;
  FOVEAL_NO_UNROLL
  for (int batch = ptx::thread_index(); batch < params.attention.sequences.batch_size;
       batch += kWarps * ptx::kWarpSize) {
    length += SequenceWork<Config>(params, batch).length();
  }
  length = running_sum(length);
  if (ptx::lane() == ptx::kWarpSize - 1) warp_sums[ptx::thread_index() / ptx::kWarpSize] = length;
  __syncthreads();
  length = 0;
  FOVEAL_UNROLL
  for (const Position sum : warp_sums) length += sum;
  return length;
}

/// Calls visit(sequence, split) in all threads, for each split of a worker's range, or of its first step
/// alone.
template <class Config, bool kFirstStepOnly, class Position, int kWarps, class Visit>
FOVEAL_DEVICE void for_each_split(const Params& params, int worker, Position (&warp_sums)[kWarps],
                                  Visit visit) {
  const int batch_size = params.attention.sequences.batch_size;
  // One round of the loop measures a small batch anyway.
  const bool small = batch_size <= ptx::kWarpSize;
  const Position measured = small ? 0 : measure_line<Config>(params, warp_sums);
  StreamKRange<Position> range;
  Position passed = 0;
  FOVEAL_NO_UNROLL
  for (int first = 0; first < batch_size; first += ptx::kWarpSize) {
    const bool exists = first + ptx::lane() < batch_size;
    const SequenceWork<Config> own(params, exists ? first + ptx::lane() : first);
    const Position length = exists ? own.length() : 0;
    const Position start = passed + running_sum(length) - length;
    passed = ptx::value_of_lane(start + length, ptx::kWarpSize - 1);
    if (first == 0) {
      range = {params.split_kv, worker, small ? passed : measured};
      if constexpr (kFirstStepOnly) range.end = range.begin + 1;
    }
    FOVEAL_NO_UNROLL
    for (u32 left = ptx::lanes_where(exists && own.concerns(range, start)); left != 0; left &= left - 1) {
      const int lane = ptx::first_lane(left);
      const SequenceWork<Config> work(params, first + lane);
      work.for_each_split(range, ptx::value_of_lane(start, lane),
                          [&](const KvSplit<Config>& split) { visit(work.sequence(), split); });
    }
  }
}

}  // namespace foveal::decode
