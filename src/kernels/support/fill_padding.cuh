// Writes the results for rows that belong to no sequence, which the attention kernels never visit.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/support/params.h"
#include "kernels/support/search.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::support {

template <class Config>
struct FillPadding {
  using Params = FillPaddingParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::Sequences& sequences = params.sequences;
    const rules::Layout& layout = params.keys ? sequences.keys : sequences.queries;
    const int blocks_in_entry = ceil_div(layout.rows, Params::kRows);
    const int entry = ptx::block_index() / blocks_in_entry;
    const rules::Sequence place{.outer = entry / sequences.inner_size, .inner = entry % sequences.inner_size};

    const bool refused = is_refused(params.state);

    // Each warp takes a few rows: its first lanes test one each, then all lanes fill them in turn.
    constexpr int kWarpShare = Params::kRows / kWarps;
    const int first_row =
        ptx::block_index() % blocks_in_entry * Params::kRows + ptx::warp_index() * kWarpShare;
    const int row = first_row + ptx::lane();
    const bool chosen = ptx::lane() < kWarpShare && row < layout.rows &&
                        (refused || is_padding(layout, sequences.batch_size, entry, row));
    if (!ptx::any_lane(chosen)) return;
    for (int i = 0; i < kWarpShare; ++i) {
      if (ptx::any_lane(chosen && ptx::lane() == i)) fill_row(params, place, first_row + i, refused);
    }
  }

 private:
  FOVEAL_DEVICE static bool is_padding(const rules::Layout& layout, int batch_size, int entry, int row) {
    const auto starts_in_time = [&](int batch) { return layout.span(batch).start <= row; };
    const rules::Span span =
        layout.span(layout.packed() ? rules::last_batch_where(batch_size, starts_in_time) : entry);
    return row < span.start || row >= span.end();
  }

  FOVEAL_DEVICE static void fill_row(const Params& params, const rules::Sequence& place, int row,
                                     bool refused) {
    const u32 word = refused ? ~0U : 0;
    FOVEAL_UNROLL
    for (const Rows& tensor : params.values) {
      const int pieces = tensor.width * static_cast<int>(sizeof(Result)) / 16;
      for (i64 i = ptx::lane(); i < i64{params.heads} * pieces; i += ptx::kWarpSize) {
        Result* start = tensor.row<Result>(place, static_cast<int>(i / pieces), row);
        reinterpret_cast<Vector<u32, 4>*>(start)[i % pieces] = {{word, word, word, word}};
      }
    }
    for (int head = ptx::lane(); head < params.heads; head += ptx::kWarpSize) {
      const float sink = params.sinks.given() ? params.sinks.at(0, head) : -ptx::infinity();
      StatsPlace(params.lse, params.stats, place, head, row).store(sink, refused ? ptx::not_a_number() : 0);
    }
  }
};

}  // namespace foveal::support
