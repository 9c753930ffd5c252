// Writes the results that the attention kernels do not: those of rows that belong to no sequence, and NaN for
// the sequences whose index values are at fault.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/index_faults.cuh"
#include "kernels/schedule/search.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::passes {

template <class Config>
concept FillPaddingConfig = requires {
  typename Config::Result;  // The dtype of the tensors that it fills.
};

template <FillPaddingConfig Config>
struct FillPadding {
  using Params = FillPaddingParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::release_next_kernel();
    const int block = ptx::block_index() - params.page_checks();
    block < 0 ? check_pages(params, ptx::block_index()) : check_rows(params, block);
  }

 private:
  FOVEAL_DEVICE static void check_pages(const Params& params, int block) {
    const int shares = params.page_check_shares;
    const rules::Sequence sequence = params.sequences[block / shares];
    const bool missing =
        any_page_missing(params.pages, params.band, sequence, block % shares, shares, kThreads) != 0;
    ptx::await_previous_kernel();
    if (!missing) return;
    for (int row = ptx::warp_index(); row < sequence.queries.length; row += kWarps)
      fill_row(params, sequence, sequence.queries.start + row, true);
  }

  /// Packed rows are usually all in use. Where sequences are few, a look at each shows that sooner than a
  /// search.
  FOVEAL_DEVICE static bool has_nothing_to_fill(const Params& params, const rules::Layout& layout) {
    const rules::Sequences& sequences = params.sequences;
    if (!layout.packed() || sequences.batch_size > 2 * kThreads || params.faults != nullptr) return false;
    const int any = any_in_block({0, sequences.batch_size}, kThreads, [&](int batch) {
      return layout.padding_before(batch).size() > 0 ||
             layout.padding_after(batch, sequences.batch_size).size() > 0 || sequences.is_out_of_range(batch);
    });
    if (any != 0) return false;
    ptx::await_previous_kernel();
    return !is_refused(params.state);
  }

  /// Each warp takes a few rows: its first lanes test one each, then all lanes fill them in turn.
  FOVEAL_DEVICE static void check_rows(const Params& params, int block) {
    const rules::Sequences& sequences = params.sequences;
    const rules::Layout& layout = params.keys ? sequences.keys : sequences.queries;
    if (has_nothing_to_fill(params, layout)) return;
    const int blocks_in_entry = ceil_div(layout.rows, Params::kRows);
    const int entry = block / blocks_in_entry;
    const rules::Sequence place{.outer = entry / sequences.inner_size, .inner = entry % sequences.inner_size};

    constexpr int kWarpShare = Params::kRows / kWarps;
    const int first_row = block % blocks_in_entry * Params::kRows + ptx::warp_index() * kWarpShare;
    const int row = first_row + ptx::lane() % kWarpShare;
    // A sequence that was cut short also spoils the rows from its end to the next one's start.
    const auto starts_in_time = [&](int batch) { return layout.span(batch).start <= row; };
    const int batch = layout.packed() ? rules::last_batch_where(sequences.batch_size, starts_in_time) : entry;
    const rules::Span span = layout.span(batch);
    const bool out_of_range = sequences.is_out_of_range(batch);

    ptx::await_previous_kernel();
    const bool misnamed = params.faults != nullptr && params.faults[batch] != 0;
    const u32 spoilt = ptx::lanes_where(out_of_range || misnamed || is_refused(params.state));
    const u32 padding = ptx::lanes_where(row < span.start || row >= span.end());
    const u32 existing = ptx::low_bits(clamped(layout.rows - first_row, 0, kWarpShare));
    for (u32 left = (spoilt | padding) & existing; left != 0; left &= left - 1) {
      const int lane = ptx::first_lane(left);
      fill_row(params, place, first_row + lane, (spoilt >> lane & 1) != 0);
    }
  }

  FOVEAL_DEVICE static void fill_row(const Params& params, const rules::Sequence& place, int row,
                                     bool spoilt) {
    const u32 word = spoilt ? ~0U : 0;
    FOVEAL_UNROLL
    for (const Rows& tensor : params.values) {
      const int pieces = tensor.width * static_cast<int>(sizeof(Result)) / 16;
      for (i64 i = ptx::lane(); i < i64{params.heads} * pieces; i += ptx::kWarpSize) {
        Result* start = tensor.row<Result>(place, static_cast<int>(i / pieces), row);
        reinterpret_cast<FourWords*>(start)[i % pieces] = {{word, word, word, word}};
      }
    }
    for (int head = ptx::lane(); head < params.heads; head += ptx::kWarpSize) {
      const float sink = params.sinks.given() ? params.sinks.at(0, head) : -ptx::infinity();
      const float log_sum = spoilt ? ptx::not_a_number() : 0;
      const StatsPlace stats(params.lse, params.stats, place, head, row);
      stats.store(sink, log_sum);
      if (params.largest_score) stats.store_largest_score(-ptx::infinity(), log_sum);
    }
  }
};

}  // namespace foveal::passes
