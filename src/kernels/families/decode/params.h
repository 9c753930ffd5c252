// The arguments of the decode kernels.
//
// Their rows are the pairs (query, head within its group) of one sequence and key head, with the head running
// fastest. A tile of rows thus reads each cached byte once for the whole group.
#pragma once

#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"
#include "kernels/softmax/results.h"

namespace foveal::decode {

/// Threads merge and store this many channels each.
inline constexpr int kChannelsInThread = 4;

/// A block may have to merge a whole tile, and waits for memory each time that its threads take new channels.
/// But every warp must first find its work.
FOVEAL_PORTABLE constexpr int merging_warps(int tile_rows, int channels) {
  return tile_rows * channels > 2048 ? 8 : 4;
}

/// Floats between the rows of the partial sums that warps trade, so that their stores meet in no bank.
inline constexpr int kTradedRowPadding = 8;

struct SplitKv {
  /// The key heads that differ in memory, and the query heads that read each.
  int heads = 0;
  Divisor group_size{};
  /// Sequences whose query count is not in here belong to another launch.
  Interval query_counts{};
  /// A worker has one block for each key head.
  int workers = 0;
  /// So many can have SMs to themselves.
  int lone_workers = 0;
  /// Not 0: sequences are split by their own lengths alone, into this many parts at most.
  int own_parts = 0;

  /// Where a sequence's slots begin under `own_parts`. Those with no queries need none.
  [[nodiscard]] FOVEAL_PORTABLE i64 first_slot(const rules::Layout& queries, int batch, int start) const {
    return i64{queries.packed() ? lesser(batch, start) : batch} * own_parts;
  }

  [[nodiscard]] FOVEAL_PORTABLE i64 slots(const rules::Sequences& sequences) const {
    const rules::Layout& queries = sequences.queries;
    return own_parts > 0 ? first_slot(queries, sequences.batch_size, queries.rows) : 2LL * workers;
  }
};

/// The unnormalised sums of the parts, [slots, heads, rows].
struct Partials {
  float* values = nullptr;
  PartStats* stats = nullptr;
  int rows = 0;

  [[nodiscard]] FOVEAL_PORTABLE int index(const SplitKv& split_kv, int slot, int head, int row) const {
    return (slot * split_kv.heads + head) * rows + row;
  }
};

struct Params {
  Attention attention{};
  SplitKv split_kv{};
  Partials partials{};
  /// Where to note whether sequences share queries; null if they cannot, or if another kernel does so.
  ScheduleState* state = nullptr;
  Rows q{};
  Rows k{};
  Rows v{};
  /// For each token, or null.
  Rows k_scales{};
  Rows v_scales{};
  ForwardResults results{};
};

}  // namespace foveal::decode
