// Lists the tiles of a ragged batch, longest first, and splits those that would keep one block busy too long.
// All of a block's threads take part.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/schedule/block_sums.cuh"
#include "kernels/schedule/chunks.h"
#include "kernels/schedule/shared_tiles.cuh"

namespace foveal::passes {

class TileLister {
 public:
  FOVEAL_DEVICE explicit TileLister(const PlanWorkParams& params)
      : attention_(params.attention), schedule_(params.schedule) {}

  FOVEAL_DEVICE void run(ScheduleState& state) {
    __shared__ Counters counters;
    if (ptx::thread_index() < kBuckets) counters.bucket_entries[ptx::thread_index()] = 0;
    if (ptx::thread_index() == 0) counters.sequences = counters.most_steps = counters.parts = 0;
    __syncthreads();
    const i64 own_steps = gather_sequences(counters);
    __syncthreads();
    const bool splits = schedule_.splitting.most_parts > 0 && schedule_.counts.tiles == nullptr;
    sort_sequences(counters, splits ? choose_limit(counters, own_steps) : counters.most_steps);
    __syncthreads();
    state.entries = write_entries(counters);
    state.parts = counters.parts;
  }

 private:
  static constexpr int kBuckets = ptx::kWarpSize;

  struct Counters {
    int sequences;
    int most_steps;
    int parts;
    int bucket_entries[kBuckets];
    float times[kPartLimits];
  };

  /// Notes the sequences that have tiles. Returns the steps of those that this thread found.
  FOVEAL_DEVICE i64 gather_sequences(Counters& counters) const {
    const rules::Sequences& sequences = attention_.sequences;
    i64 total = 0;
    FOVEAL_NO_UNROLL
    for (int first = ptx::warp_index() * ptx::kWarpSize; first < sequences.batch_size;
         first += ptx::thread_count()) {
      const bool exists = first + ptx::lane() < sequences.batch_size;
      rules::Sequence sequence = sequences[exists ? first + ptx::lane() : first];
      if (schedule_.shares_tiles) join_runs(sequence, exists);
      if (const int tiles = exists ? schedule_.tiles_of(sequence) : 0; tiles > 0) {
        const TileSteps steps = steps_of(sequence, tiles);
        // Assigned as a whole, it would be stored byte by byte.
        ListedSequence& listed = schedule_.list.sequences[atomicAdd(&counters.sequences, 1)];
        listed.sequence = sequence, listed.steps = steps;
        atomicMax(&counters.most_steps, steps.most);
        total += i64{tiles} * steps.mean;
      }
    }
    return total;
  }

  /// Judged by the first, the middle and the last owned row.
  [[nodiscard]] FOVEAL_DEVICE TileSteps steps_of(const rules::Sequence& sequence, int tiles) const {
    const rules::BandMask band(attention_.mask.band, sequence);
    const int last = schedule_.owned(sequence).length - 1;
    const Divisor& step_rows = schedule_.splitting.step_rows;
    const auto at = [&](int row) {
      if (const int named = attention_.key_indices.count; named > 0)
        return (named + step_rows - 1) / step_rows;
      const int streamed = (schedule_.owns_keys ? band.queries_of(row) : band.keys_of(row)).size();
      return (streamed + step_rows - 1) / step_rows * (schedule_.owns_keys ? attention_.group_size : 1);
    };
    const int steps[] = {at(0), at(last / 2), at(last)};
    return {
        .tiles = tiles,
        .fewest = lesser(steps[0], steps[2]),
        .most = greater(greater(steps[0], steps[1]), steps[2]),
        .mean = static_cast<int>((steps[0] + i64{2} * steps[1] + steps[2] + 3) / 4),
        .chunks = schedule_.splitting.by_chunks ? Chunks(step_rows).of_keys(band.keys_in_use()).size() : 0};
  }

  /// Each warp tries one limit on a part's steps.
  FOVEAL_DEVICE int choose_limit(Counters& counters, i64 own_steps) const {
    const int blocks = schedule_.splitting.blocks;
    const float share = static_cast<float>(block_sum(own_steps) * schedule_.heads) *
                        ptx::reciprocal(static_cast<float>(blocks));
    const auto limit_of = [&](int index) {
      return part_limit(index, share, least_part_limit(schedule_.owns_keys), counters.most_steps);
    };
    if (limit_of(kPartLimits - 1) >= counters.most_steps) return counters.most_steps;

    if (const int index = ptx::warp_index(); index < kPartLimits) {
      SplitLoad load;
      FOVEAL_NO_UNROLL
      for (int i = ptx::lane(); i < counters.sequences; i += ptx::kWarpSize)
        load.add(schedule_.list.sequences[i].steps, schedule_.heads, limit_of(index));
      load = {warp_sum(load.steps), warp_sum(load.parts), warp_sum(load.long_items),
              warp_sum(load.long_steps), ptx::max_in_warp(load.longest)};
      const float time = load.parts <= schedule_.splitting.most_parts ? load.time(blocks) : ptx::infinity();
      if (ptx::lane() == 0) counters.times[index] = time;
    }
    __syncthreads();
    int best = 0;
    FOVEAL_NO_UNROLL
    for (int index = 1; index < kPartLimits; ++index) {
      if (counters.times[index] < counters.times[best]) best = index;
    }
    return limit_of(best);
  }

  /// Buckets are half an octave wide, longest first.
  FOVEAL_DEVICE static int bucket_of(const ListedSequence& listed) {
    const float steps =
        static_cast<float>(listed.steps.most + 1) * ptx::reciprocal(static_cast<float>(listed.parts));
    return clamped(kBuckets - 1 - static_cast<int>(2 * ptx::log2(steps)), 0, kBuckets - 1);
  }

  /// The first half of a counting sort. It leaves each sequence's place within its bucket.
  FOVEAL_DEVICE void sort_sequences(Counters& counters, int limit) const {
    FOVEAL_NO_UNROLL
    for (int i = ptx::thread_index(); i < counters.sequences; i += ptx::thread_count()) {
      ListedSequence& listed = schedule_.list.sequences[i];
      listed.parts = listed.steps.parts(limit);
      listed.first_entry = atomicAdd(&counters.bucket_entries[bucket_of(listed)], listed.entries());
      listed.first_part =
          listed.parts > 1 ? atomicAdd(&counters.parts, listed.entries() * schedule_.heads) : 0;
    }
  }

  /// Returns how many there are.
  FOVEAL_DEVICE int write_entries(const Counters& counters) const {
    const int in_bucket = counters.bucket_entries[ptx::lane()];
    const int bucket_start = running_sum(in_bucket) - in_bucket;
    FOVEAL_NO_UNROLL
    for (int first = ptx::warp_index() * ptx::kWarpSize; first < counters.sequences;
         first += ptx::thread_count()) {
      const int i = first + ptx::lane();
      const bool exists = i < counters.sequences;
      ListedSequence& listed = schedule_.list.sequences[exists ? i : first];
      const int start = ptx::value_of_lane(bucket_start, bucket_of(listed));
      const int first_entry = exists ? listed.first_entry += start : 0;
      const int count = exists ? listed.entries() : 0;
      // A lane writes a few entries itself, and the whole warp writes a longer run.
      constexpr int kFew = 8;
      FOVEAL_NO_UNROLL
      for (int entry = 0; entry < lesser(count, kFew); ++entry)
        schedule_.list.entries[first_entry + entry] = i;
      FOVEAL_NO_UNROLL
      for (u32 left = ptx::lanes_where(count > kFew); left != 0; left &= left - 1) {
        const int lane = ptx::first_lane(left);
        int* run = schedule_.list.entries + ptx::value_of_lane(first_entry, lane);
        const int end = ptx::value_of_lane(count, lane);
        FOVEAL_NO_UNROLL
        for (int entry = kFew + ptx::lane(); entry < end; entry += ptx::kWarpSize) run[entry] = first + lane;
      }
    }
    return ptx::value_of_lane(bucket_start + in_bucket, kBuckets - 1);
  }

  const Attention& attention_;
  const Schedule& schedule_;
};

}  // namespace foveal::passes
