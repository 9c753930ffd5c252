// Finds the mean of each sequence's keys, and the scales of its keys and values. Numbers that are not finite
// count as 0, so that they spoil only their own rows.
#pragma once

#include "kernels/ops/quantise/row_share.cuh"

namespace foveal::quantising {

template <QuantiseConfig Config>
struct MeasureTiles {
  using Params = quantising::Params;
  using Key = RowShare<Config, Config::kHeadSize>;
  using Value = RowShare<Config, Config::kValueSize>;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::release_next_kernel();
    with_tile(params, params.sequences.keys, kMeasuredRows, params.key_heads, ptx::block_index(),
              [&](const NumberedTile& tile) { measure(params, tile); });
    // This runs beside FitFeedback. Only later kernels need that to end, so one block waits for it.
    if (blockIdx.x + 1 == gridDim.x) ptx::await_previous_kernel();
  }

 private:
  FOVEAL_DEVICE static void measure(const Params& params, NumberedTile tile) {
    float sums[Key::kSlots] = {};
    float largest[kMagnitudes] = {};
    const rules::Span& span = tile.sequence.keys;
    FOVEAL_NO_UNROLL
    for (const int end = lesser(tile.first_row + kMeasuredRows, span.length); tile.first_row < end;
         tile.first_row += kWarpRows) {
      Key keys[Key::kTurns];
      Value values[Value::kTurns];
      Key::load_strip(keys, params.k.wide, tile, span), Value::load_strip(values, params.v.wide, tile, span);
      FOVEAL_UNROLL
      for (const Key& key : keys) {
        FOVEAL_UNROLL
        for (int slot = 0; slot < Key::kSlots; ++slot) sums[slot] += rules::finite_or_zero(key[slot]);
        largest[0] = key.largest_magnitude(largest[0]);
      }
      FOVEAL_UNROLL
      for (const Value& value : values) largest[1] = value.largest_magnitude(largest[1]);
    }

    float* measures =
        params.measures + (i64{blockIdx.x} * kWarps + ptx::warp_index()) * (Config::kHeadSize + kMagnitudes);
    FOVEAL_UNROLL
    for (int slot = 0; slot < Key::kSlots; ++slot) {
      const float sum = Key::sum_of_rows(sums[slot]);
      if (ptx::lane() < ptx::kWarpSize / Key::kRowsInTurn) measures[Key::channel_of(slot)] = sum;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kMagnitudes; ++i) {
      FOVEAL_UNROLL
      for (int bit = 1; bit < ptx::kWarpSize; bit *= 2)
        largest[i] = ptx::max(largest[i], ptx::exchange(largest[i], bit));
      if (ptx::lane() == 0) measures[Config::kHeadSize + i] = largest[i];
    }
  }
};

/// A block takes one sequence's head, and a thread takes one of its measures.
template <QuantiseConfig Config>
struct JoinMeasures {
  using Params = quantising::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    const rules::Sequence sequence = params.sequences[static_cast<int>(blockIdx.x / params.key_heads)];
    const int head = static_cast<int>(blockIdx.x % params.key_heads);
    const float spoiler = is_in_disorder(params.sequences) ? ptx::not_a_number() : 0;
    const TileNumbers numbers{kWarps * kMeasuredRows};
    const i64 first = numbers.first(params.sequences.keys, sequence.batch, sequence.keys.start);
    const int tiles = spoiler == 0 ? numbers.of(sequence.keys.length) : 0;
    ptx::follow_previous_kernel();
    if (const int measure = ptx::thread_index(); measure < kMeasures) {
      const bool is_sum = measure < Config::kHeadSize;
      float total = 0;
      for (int tile = 0; tile < tiles; tile += kInFlight / kWarps) {
        float parts[kInFlight];
        FOVEAL_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const i64 block = (first + tile + n / kWarps) * params.key_heads + head;
          parts[n] = tile + n / kWarps < tiles
                         ? params.measures[(block * kWarps + n % kWarps) * kMeasures + measure]
                         : 0;
        }
        FOVEAL_UNROLL
        for (const float part : parts) total = is_sum ? total + part : ptx::max(total, part);
      }
      if (is_sum) {
        params.means[i64{blockIdx.x} * Config::kHeadSize + measure] =
            params.centres ? total / static_cast<float>(greater(sequence.keys.length, 1)) : 0;
      } else if (measure == Config::kHeadSize) {
        *params.k.scale.row<float>(sequence, head, 0) = rules::key_scale(total) + spoiler;
      } else {
        *params.v.scale.row<float>(sequence, head, 0) = rules::fitting_scale(rules::kE4M3, total) + spoiler;
      }
    }
  }

 private:
  static constexpr int kMeasures = Config::kHeadSize + kMagnitudes;
  static constexpr int kInFlight = 64;

  /// Packed sequences that are out of order could round each other's rows, or none. So all get NaN.
  FOVEAL_DEVICE static bool is_in_disorder(const rules::Sequences& sequences) {
    if (!sequences.queries.packed() && !sequences.keys.packed()) return false;
    bool found = false;
    for (int batch = ptx::thread_index(); batch < sequences.batch_size;
         batch += Config::kHeadSize + ptx::kWarpSize) {
      found |= sequences.is_out_of_range(batch) || sequences.queries.overlaps_previous(batch) ||
               sequences.keys.overlaps_previous(batch);
    }
    return __syncthreads_or(found ? 1 : 0) != 0;
  }
};

}  // namespace foveal::quantising
