// The end of a forward item, for the kernels that hold O in registers.
#pragma once

#include "kernels/schedule/shared_tiles.cuh"
#include "kernels/softmax/chunk_sums.cuh"
#include "kernels/softmax/online_softmax.cuh"
#include "kernels/softmax/results.h"
#include "kernels/tiles/residuals.cuh"

namespace foveal {

/// For this thread's two rows, before `normalise` brings in the sink. All lanes take part.
template <class Softmax, bool kPacked>
FOVEAL_DEVICE void store_largest_score(const Softmax& softmax, const Rows& stats,
                                       const QueryRows<kPacked>& rows) {
  const PartStats of_rows[] = {softmax.stats(0), softmax.stats(1)};
  const int half = lane_in_quad();
  const PartStats own = half == 0 ? of_rows[0] : of_rows[1];
  if (half < 2 && rows.exists(half))
    rows.stats_place({}, stats, half).store_largest_score(own.largest, own.sum);
}

/// Whichever holds a row's m and l at the end of an item.
template <class Config, class Softmax, class Chunks>
FOVEAL_DEVICE auto& final_sums(Softmax& softmax, Chunks& chunks) {
  if constexpr (Config::kChunks) {
    return chunks;
  } else {
    return softmax;
  }
}

/// For this thread's rows `row` and `row + 8` of a sequence. `out` has the channels from kFirstChannel on,
/// and store_out(rows) stores them once they are finished. With kStoresStats it answers for the rows' LSE and
/// stats too.
template <class Config, int kFirstChannel = 0, bool kStoresStats = true, class Params, class Softmax,
          int kChannels, class StoreOut>
FOVEAL_DEVICE void finish_rows(const Params& params, const Work& work, int row, Softmax& softmax,
                               Accumulator<kChannels>& out, StoreOut store_out) {
  const Attention& attention = params.attention;
  const QueryRows<Config::kPacksHeads> rows(work.sequence, work.head, row, attention.packed_heads);
  // A part of a split tile leaves O, m and l for passes/merge_parts.cuh.
  if (Config::kSplits && work.part.count > 1) {
    const int tile_rows = Config::kNamesKeys ? params.schedule.numbers.tile_rows : Config::kTileQueries;
    const int in_tile = Config::kNamesKeys ? row - work.first_row
                                           : static_cast<int>(static_cast<u32>(row) % Config::kTileQueries);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PartStats stats = softmax.stats(half);
      const float gain = softmax.rounding_gain(half, stats.sum);
      if (!rows.exists(half)) continue;
      FOVEAL_UNROLL
      for (int slot = 0; slot < kChannels / 4; ++slot) out(half, slot) *= gain;
      const Rows& sums = params.parts.out;
      store_row(sums.row<float>({}, work.part.number, in_tile + 8 * half) + kFirstChannel,
                sums.width - kFirstChannel, out, half);
      if (kStoresStats && lane_in_quad() == 0)
        params.parts.stats[work.part.number * tile_rows + in_tile + 8 * half] = stats;
    }
    return;
  }

  const auto sink = [&](int half) {
    return attention.sinks.given() ? attention.sinks.at(0, rows.head(half)) : -ptx::infinity();
  };
  float gain = Config::kDropout ? attention.dropout_gain : 1;
  if constexpr (Config::kQuantised)
    gain *= cache_scale(attention.v_scale, attention, work.sequence, work.head);
  if constexpr (kStoresStats && Config::kLargestScore)
    store_largest_score(softmax, params.results.stats, rows);
  softmax.normalise(out, {sink(0), sink(1)}, gain);  // O /= l
  store_out(rows);
  const Rows& residual = params.results.residual;
  store_residuals<typename Config::Result>(
      kFirstChannel == 0 ? residual : residual.from_channel<unsigned char>(kFirstChannel), rows, out);
  if constexpr (kStoresStats) softmax.store(params.results.lse, params.results.stats, rows);
  report_crosstalk<Config>(params.schedule, work, out);
}

}  // namespace foveal
