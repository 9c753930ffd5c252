// Sets up a schedule: resets its counter, lists the tiles of a ragged batch, and picks out the heavy tiles of
// a tile-count pre-pass. One block. Orders within a size class vary from run to run, which changes no result.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/index_faults.cuh"

namespace foveal::passes {

template <class /*EmptyConfig*/>
struct PlanWork {
  using Params = PlanWorkParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::Sequences& sequences = params.attention.sequences;
    const Schedule& schedule = params.schedule;
    ScheduleState state{.heavy_above = 0x7fffffff};
    if (sequences.ragged()) state.overlapping = any_overlap(sequences, schedule.owns_keys, kThreads);
    if (sequences.ragged() && schedule.owns_keys) state.out_of_range = any_out_of_range(sequences, kThreads);
    if (schedule.list != nullptr) list_tiles(sequences, schedule, state);
    if (schedule.counts.heavy != nullptr) list_heavy_items(schedule, state);
    if (ptx::thread_index() == 0) *schedule.state = state;
  }

 private:
  static constexpr int kBuckets = 64;

  /// A tile's cost goes with the length that it streams. Buckets are half an octave wide, longest first.
  FOVEAL_DEVICE static int bucket(const Schedule& schedule, const rules::Sequence& sequence) {
    const int streamed = (schedule.owns_keys ? sequence.queries : sequence.keys).length;
    return kBuckets - 1 - static_cast<int>(2 * ptx::log2(static_cast<float>(streamed + 2)));
  }

  /// A counting sort of the sequences.
  FOVEAL_DEVICE static void list_tiles(const rules::Sequences& sequences, const Schedule& schedule,
                                       ScheduleState& state) {
    __shared__ u64 bucket_tiles[kBuckets];
    __shared__ u32 cursors[kBuckets];
    const int thread = ptx::thread_index();
    if (thread < kBuckets) bucket_tiles[thread] = 0;
    __syncthreads();

    for (int batch = thread; batch < sequences.batch_size; batch += kThreads) {
      const rules::Sequence sequence = sequences[batch];
      atomicAdd(&bucket_tiles[bucket(schedule, sequence)], static_cast<u64>(schedule.tiles_of(sequence)));
    }
    __syncthreads();

    u64 total = 0;
    for (int i = 0; i < kBuckets; ++i) {
      if (i == thread) cursors[i] = static_cast<u32>(total);
      total += bucket_tiles[i];
    }
    // Only overlapping sequences, which are the caller's fault, can overflow the list.
    if (total > static_cast<u64>(schedule.tiles)) return;
    state.entries = static_cast<int>(total);
    __syncthreads();

    for (int batch = thread; batch < sequences.batch_size; batch += kThreads) {
      const rules::Sequence sequence = sequences[batch];
      const int tiles = schedule.tiles_of(sequence);
      const int first =
          static_cast<int>(atomicAdd(&cursors[bucket(schedule, sequence)], static_cast<u32>(tiles)));
      for (int tile = 0; tile < tiles; ++tile) schedule.list[first + tile] = {batch, first};
    }
  }

  /// Lists heavy tiles in three size classes, largest first.
  FOVEAL_DEVICE static void list_heavy_items(const Schedule& schedule, ScheduleState& state) {
    __shared__ i64 thread_steps[kThreads];
    __shared__ int items;
    __shared__ int parts;
    const TileCounts& counts = schedule.counts;
    const int thread = ptx::thread_index();
    if (thread == 0) items = 0, parts = 0;
    i64 own_steps = 0;
    for (int i = thread; i < counts.tile_count; i += kThreads) own_steps += counts.tiles[i].steps;
    thread_steps[thread] = own_steps;
    for (int half = kThreads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (thread < half) thread_steps[thread] += thread_steps[thread + half];
    }
    __syncthreads();

    const int copies = schedule.heads / counts.heads;
    const i64 share = ceil_div<i64>(thread_steps[0] * copies, counts.blocks);
    const i64 part_limit = greater<i64>(ceil_div<i64>(2 * share, 3), TileCounts::kLeastPartLimit);
    i64 ceiling = state.heavy_above;
    for (int divisor = 2; divisor <= 8; divisor *= 2) {
      const i64 floor = lesser(ceil_div<i64>(share, divisor), ceiling);
      for (int i = thread; i < counts.tile_count; i += kThreads) {
        const CountedTile tile = counts.tiles[i];
        if (tile.steps <= floor || tile.steps > ceiling) continue;
        const int count = counts.most_parts > 0 ? static_cast<int>(ceil_div<i64>(tile.steps, part_limit)) : 1;
        const int first_item = atomicAdd(&items, copies * count);
        const int first_part = count > 1 ? atomicAdd(&parts, copies * count) : 0;
        for (int j = 0; j < copies * count; ++j) {
          counts.heavy[first_item + j] = {
              tile, i % counts.heads + j / count, {j % count, count, first_part + j}};
        }
      }
      ceiling = floor;
      __syncthreads();
    }
    state.heavy_items = items;
    state.heavy_above = static_cast<int>(ceiling);
  }
};

}  // namespace foveal::passes
