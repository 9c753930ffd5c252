// The skeleton of both passes: read a row into registers, reduce it to a summary, and write it.
//
// A row belongs to part of a warp, several warps or a cluster of blocks. One that is too long even for that
// is `kRereads`: it goes through the registers in chunks, once for the summary and once to be written.
#pragma once

#include "kernels/ops/softmax/config.cuh"
#include "kernels/ops/softmax/row.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/tma.cuh"

namespace foveal::softmax {

/// A `Pass` reads its thread's share of a chunk as it is made. Its `Summary` starts from `nothing()`, and
/// has `merged(other)` and `across(lanes)`.
template <class Config, class Pass>
class RowKernel {
 public:
  using Params = softmax::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    const RowTiling& tiling = params.tiling;
    // Another block's shared memory may be written only once that block has started.
    if constexpr (Config::kClusters) {
      if (tiling.cluster_bits > 0) ptx::arrive_at_cluster_relaxed();
    }
    using Index = typename Config::Index;
    const u32 cluster = blockIdx.x >> tiling.cluster_bits;
    const u32 block_row = threadIdx.x >> tiling.thread_bits;
    const Row<Config> row(params, Index{cluster} * static_cast<u32>(tiling.block_rows) + block_row);
    const auto block = static_cast<int>(blockIdx.x - (cluster << tiling.cluster_bits));
    const int thread =
        block * tiling.block_threads + static_cast<int>(threadIdx.x - (block_row << tiling.thread_bits));

    if constexpr (Config::kRereads) {
      const int chunk_keys = tiling.row_threads * Config::kVectors * Config::kWidth;
      Summary own = Summary::nothing();
      int start = 0;
      FOVEAL_NO_UNROLL
      for (; start < params.keys; start += chunk_keys) own = own.merged(Pass(row, thread, start).summary());
      const Summary whole = across_row(own, tiling, thread);
      // Backwards, since the last chunks are the likeliest to be in L2 still.
      FOVEAL_NO_UNROLL
      for (start -= chunk_keys; start >= 0; start -= chunk_keys) Pass(row, thread, start).write(whole);
    } else {
      if constexpr (Config::kClusters && Config::kWidth > 1) {
        if (tiling.rows_ahead > 0 && thread == 0) prefetch(Row<Config>(params, cluster + tiling.rows_ahead));
      }
      Pass pass(row, thread, 0);
      pass.write(across_row(pass.summary(), tiling, thread));
    }
  }

 private:
  using Summary = typename Pass::Summary;

  static constexpr int kMaxWarps =
      (Config::kClusters ? kMaxClusterBlocks : 1) * kMaxBlockThreads / ptx::kWarpSize;

  /// A large block loads nothing while it computes and stores, so it has a later block's row fetched
  /// meanwhile.
  FOVEAL_DEVICE static void prefetch(const Row<Config>& row) {
    const auto whole_vectors = [&](const auto* first) {
      const auto to_boundary = static_cast<int>(-reinterpret_cast<u64>(first) % 16);
      const int bytes = (row.visible_keys * int{sizeof(*first)} - to_boundary) / 16 * 16;
      if (bytes > 0) ptx::prefetch_bytes(reinterpret_cast<const char*>(first) + to_boundary, bytes);
    };
    whole_vectors(row.input);
    if (row.params.partner != nullptr) whole_vectors(row.partner);
  }

  /// Every thread of the row gets the same bits. Spare threads come here too, and only the tiling decides
  /// a branch around a shuffle or a barrier, so all threads take it alike.
  FOVEAL_DEVICE static Summary across_row(Summary summary, const RowTiling& tiling, int thread) {
    summary = summary.across(tiling.row_threads);
    if (tiling.row_threads <= ptx::kWarpSize) return summary;

    __shared__ Summary of_warps[kMaxWarps];
    const int row_warps = tiling.row_threads / ptx::kWarpSize;
    const int lane = ptx::lane();
    if constexpr (Config::kClusters) {
      if (tiling.cluster_bits > 0) {
        ptx::wait_for_cluster();
        if (lane < 1 << tiling.cluster_bits) *ptx::in_block(of_warps + warp_of(thread), lane) = summary;
        ptx::arrive_at_cluster();
        ptx::wait_for_cluster();
        // A row has a cluster only if it has more than 32 warps.
        summary = of_warps[lane];
        FOVEAL_NO_UNROLL
        for (int warp = lane + ptx::kWarpSize; warp < row_warps; warp += ptx::kWarpSize) {
          summary = summary.merged(of_warps[warp]);
        }
        return summary.across(ptx::kWarpSize);
      }
    }
    const int own_warp = warp_of(static_cast<int>(threadIdx.x));
    if (lane == 0) of_warps[own_warp] = summary;
    ptx::sync_threads(0, tiling.block_threads);
    const int warp = lane & (tiling.merging_lanes - 1);
    summary = warp < row_warps ? of_warps[own_warp - warp_of(thread) + warp] : Summary::nothing();
    return summary.across(tiling.merging_lanes);
  }

  FOVEAL_DEVICE static int warp_of(int thread) {
    return static_cast<int>(static_cast<u32>(thread) / ptx::kWarpSize);
  }
};

/// The steps of a butterfly in each group of `lanes` neighbouring lanes, or in the warp if it has no more.
template <class Function>
FOVEAL_DEVICE void for_each_lane_bit(int lanes, Function function) {
  FOVEAL_UNROLL
  for (int bit = 1; bit < ptx::kWarpSize; bit *= 2) {
    if (bit < kMinRowThreads || bit < lanes) function(bit);
  }
}

FOVEAL_DEVICE float sum_across(int lanes, float value) {
  for_each_lane_bit(lanes, [&](int bit) { value = ptx::rounded_sum(value, ptx::exchange(value, bit)); });
  return value;
}

}  // namespace foveal::softmax
