// The skeleton of both passes: read a row into registers, reduce it to a summary, and write it.
//
// A row belongs to part of a warp, several warps or a cluster of blocks. One that is too long even for that
// is `kRereads`: it goes through the registers in chunks, once for the summary and once to be written.
#pragma once

#include "kernels/ops/softmax/config.cuh"
#include "kernels/ops/softmax/row.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"

namespace foveal::softmax {

/// A `Pass` reads its thread's share of a chunk as it is made. Its `Summary` starts from `nothing()`, and
/// has `merged(other)` and `across<kLanes>()`.
template <class Config, class Pass>
class RowKernel {
 public:
  using Params = softmax::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    // Another block's shared memory may be written only once that block has started.
    if constexpr (kBlocks > 1) ptx::arrive_at_cluster_relaxed();
    using Index = typename Config::Index;
    const Row<Config> row(params, Index{blockIdx.x} / kBlocks * kBlockRows + threadIdx.x / kRowThreads);
    const auto thread = static_cast<int>(blockIdx.x % kBlocks * Config::kThreads + threadIdx.x % kRowThreads);

    if constexpr (Config::kRereads) {
      const int chunks = ceil_div(params.keys, Pass::kChunkKeys);
      Summary own = Summary::nothing();
      FOVEAL_NO_UNROLL
      for (int chunk = 0; chunk < chunks; ++chunk) own = own.merged(Pass(row, thread, chunk).summary());
      const Summary whole = across_row(own, thread);
      // Backwards, since the last chunks are the likeliest to be in L2 still.
      FOVEAL_NO_UNROLL
      for (int chunk = chunks - 1; chunk >= 0; --chunk) Pass(row, thread, chunk).write(whole);
    } else {
      Pass pass(row, thread, 0);
      pass.write(across_row(pass.summary(), thread));
    }
  }

 private:
  using Summary = typename Pass::Summary;

  static constexpr int kRowThreads = Config::kRowThreads;
  static constexpr int kBlocks = ceil_div(kRowThreads, Config::kThreads);
  static constexpr int kBlockRows = ceil_div(Config::kThreads, kRowThreads);
  static constexpr int kRowWarps = ceil_div(kRowThreads, ptx::kWarpSize);

  /// Every thread of the row gets the same bits.
  FOVEAL_DEVICE static Summary across_row(Summary summary, int thread) {
    summary = summary.template across<lesser(kRowThreads, ptx::kWarpSize)>();
    if constexpr (kRowWarps > 1) {
      __shared__ Summary of_rows[kBlockRows][kRowWarps];
      Summary* const of_warps = of_rows[threadIdx.x / kRowThreads];
      Summary* const own = of_warps + thread / ptx::kWarpSize;
      const int lane = ptx::lane();
      if constexpr (kBlocks > 1) {
        ptx::wait_for_cluster();
        if (lane < kBlocks) *ptx::in_block(own, lane) = summary;
        ptx::arrive_at_cluster();
        ptx::wait_for_cluster();
      } else {
        if (lane == 0) *own = summary;
        ptx::sync_threads(0, Config::kThreads);
      }
      summary = of_warps[lane % kRowWarps];
      FOVEAL_UNROLL
      for (int warp = ptx::kWarpSize; warp < kRowWarps; warp += ptx::kWarpSize) {
        summary = summary.merged(of_warps[warp + lane]);
      }
      summary = summary.template across<lesser(kRowWarps, ptx::kWarpSize)>();
    }
    return summary;
  }
};

/// The sum over each group of `kLanes` neighbouring lanes.
template <int kLanes>
FOVEAL_DEVICE float sum_across(float value) {
  FOVEAL_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) value = ptx::rounded_sum(value, ptx::exchange(value, bit));
  return value;
}

}  // namespace foveal::softmax
