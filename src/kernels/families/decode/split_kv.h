// The split-KV scheduler, in the manner of stream-K. The steps of all row tiles are laid end to end on one
// line, and each worker takes an equal stretch of it, whatever the lengths are. A worker's blocks read the
// same keys of different heads at the same time, which keeps their reads close together in memory.
#pragma once

#include "kernels/families/decode/params.h"

namespace foveal::decode {

/// All that comes before the first load adds to a call's time, so a plain batch shows the compiler what it
/// lacks: it has no window, and no index arrays but the two that engines use.
template <class Config>
FOVEAL_PORTABLE rules::Sequence sequence_at(const rules::Sequences& sequences, int batch) {
  if constexpr (!Config::kPlainBatch) return sequences[batch];
  const rules::Layout& queries = sequences.queries;
  const rules::Layout& keys = sequences.keys;
  return rules::Sequences{
      .queries = {.boundaries = queries.boundaries, .rows = queries.rows, .longest = queries.longest},
      .keys = {.lengths = keys.lengths, .rows = keys.rows, .longest = keys.longest}}[batch];
}

/// Which of a row tile's parts a block computes, and where they all leave their sums.
struct SplitSlots {
  int part = 0;
  /// Below 2, there is nothing to merge.
  int parts = 0;
  /// Part 0 has `first_slot`; part p has `base_slot + p`.
  int first_slot = 0;
  int base_slot = 0;

  [[nodiscard]] FOVEAL_PORTABLE int slot(int index) const {
    return index == 0 ? first_slot : base_slot + index;
  }
};

/// A tile of rows on a line that is cut at equal intervals, and one of those intervals.
template <class Position>
struct TileSplits {
  Position tile_start = 0;
  int tile_steps = 0;
  Position interval_length = 1;
  int interval = 0;
  /// Where the intervals' slots begin, for a part that opens its tile and for one that continues it.
  int opening_slots = 0;
  int continuing_slots = 0;

  /// This divides, so it is asked for only once the loads have begun.
  [[nodiscard]] FOVEAL_PORTABLE SplitSlots slots() const {
    if (tile_steps == 0) return {};
    const auto first = static_cast<int>(tile_start / interval_length);
    const auto last = static_cast<int>((tile_start + tile_steps - 1) / interval_length);
    return {.part = interval - first,
            .parts = last - first + 1,
            .first_slot = opening_slots + first,
            .base_slot = continuing_slots + first};
  }
};

/// Some keys for one tile of rows.
template <class Config>
struct KvSplit {
  /// Steps begin on a multiple of this, as dropout's words do.
  static constexpr int kKeyAlignment = 16;

  int first_row = 0;
  Interval keys{};
  TileSplits<typename Config::Position> splits{};

  [[nodiscard]] FOVEAL_PORTABLE int first_key() const { return keys.begin & -kKeyAlignment; }

  [[nodiscard]] FOVEAL_PORTABLE int steps() const {
    return keys.size() == 0 ? 0 : static_cast<int>(ceil_div<u32>(keys.end - first_key(), Config::kTileKeys));
  }
};

/// The stretch of the line that a worker takes.
template <class Position>
struct StreamKRange {
  int worker = 0;
  Position length = 0;
  Position begin = worker * length;
  Position end = begin + length;

  StreamKRange() = default;
  /// Two blocks on an SM with a step each are slower than one with two steps. They make twice the parts, and
  /// leave no room for the merging blocks to start early.
  FOVEAL_PORTABLE StreamKRange(const SplitKv& split_kv, int worker, Position line_length)
      : worker(worker),
        length(greater<Position>(ceil_div<Position>(line_length, split_kv.workers),
                                 line_length > split_kv.lone_workers ? 2 : 1)) {}
};

/// The keys of a part under `batch_invariant`, if the sequence is not too long for the most parts allowed.
inline constexpr int kInvariantPartKeys = 512;
inline constexpr int kMostInvariantParts = 32;

/// The work of one sequence.
template <class Config>
class SequenceWork {
 public:
  using Position = typename Config::Position;

  FOVEAL_PORTABLE SequenceWork(const Params& params, int batch)
      : params_(params),
        sequence_(sequence_at<Config>(params.attention.sequences, batch)),
        rows_(params.split_kv.query_counts.contains(queries()) ? queries() * params.split_kv.group_size : 0),
        whole_{.keys = rows_ == 0            ? Interval{}
                       : Config::kPlainBatch ? Interval{0, sequence_.keys.length}
                                             : keys_seen(0, queries() - 1)},
        steps_(whole_.steps()) {}

  [[nodiscard]] FOVEAL_PORTABLE const rules::Sequence& sequence() const { return sequence_; }

  /// The room that it takes on the line.
  [[nodiscard]] FOVEAL_PORTABLE Position length() const { return steps_ == 0 ? 0 : row_tiles() * pitch(); }

  /// Such a sequence takes no room, but its results must be written, so those go round the workers.
  [[nodiscard]] FOVEAL_PORTABLE bool sees_no_key() const { return steps_ == 0 && rows_ > 0; }

  [[nodiscard]] FOVEAL_PORTABLE bool meets(const StreamKRange<Position>& range, Position start) const {
    return steps_ > 0 && start < range.end && range.begin < start + length();
  }

  /// Calls visit(split) for each of a range's splits. The sequence lies at `start` and meets the range, or
  /// sees no key.
  template <class Visit>
  FOVEAL_PORTABLE void for_each_split(const StreamKRange<Position>& range, Position start,
                                      Visit visit) const {
    const int reach = greater(steps_, 1);
    const Position begin = steps_ == 0 ? 0 : range.begin - start;
    const Position end = steps_ == 0 ? row_tiles() * pitch() : range.end - start;
    for (int turn = begin < pitch() ? 0 : static_cast<int>(begin / pitch());
         turn < row_tiles() && turn * pitch() < end; ++turn) {
      const Position at = turn * pitch();
      const Interval mine{static_cast<int>(clamped<Position>(begin - at, 0, reach)),
                          static_cast<int>(lesser<Position>(end - at, reach))};
      // Under a causal mask the later tiles cost more, so the two ends take turns.
      const int first_row = (turn % 2 == 0 ? turn / 2 : row_tiles() - 1 - turn / 2) * Config::kTileRows;
      if constexpr (Config::kByOwnLength) {
        // Each part goes to the range in which it starts.
        const int size = own_part_steps();
        for (int part = ceil_div(mine.begin, size); part * size < mine.end; ++part) {
          visit(split(first_row, {part * size, (part + 1) * size}, own_splits(part)));
        }
      } else if (mine.size() > 0) {
        // A worker may continue one tile from the worker before it and leave one unfinished, so it has two
        // slots.
        visit(split(first_row, mine,
                    {start + at, steps_, range.length, range.worker, params_.split_kv.workers, 0}));
      }
    }
  }

  [[nodiscard]] FOVEAL_PORTABLE TileSplits<Position> own_splits(int part) const {
    const auto slots = static_cast<int>(params_.split_kv.first_slot(
        params_.attention.sequences.queries, sequence_.batch, sequence_.queries.start));
    return {0, steps_, own_part_steps(), part, slots, slots};
  }

 private:
  [[nodiscard]] FOVEAL_PORTABLE int queries() const { return sequence_.queries.length; }
  /// Starting on a tile of rows costs about as much as a step.
  [[nodiscard]] FOVEAL_PORTABLE Position pitch() const { return steps_ + 1; }
  [[nodiscard]] FOVEAL_PORTABLE int row_tiles() const {
    return static_cast<int>(ceil_div<u32>(rows_, Config::kTileRows));
  }

  [[nodiscard]] FOVEAL_PORTABLE Interval keys_seen(int first_query, int last_query) const {
    const rules::BandMask band = band_of<Config>(params_.attention, sequence_);
    return {band.keys_of(first_query).begin, band.keys_of(last_query).end};
  }

  /// There are slots for only one tile of rows in each sequence.
  [[nodiscard]] FOVEAL_PORTABLE int own_part_steps() const {
    if (row_tiles() > 1) return greater(steps_, 1);
    return greater(kInvariantPartKeys / Config::kTileKeys, ceil_div(steps_, params_.split_kv.own_parts));
  }

  [[nodiscard]] FOVEAL_PORTABLE KvSplit<Config> split(int first_row, Interval steps,
                                                      const TileSplits<Position>& splits) const {
    const int last_row = lesser(first_row + Config::kTileRows, rows_) - 1;
    const Divisor& group_size = params_.split_kv.group_size;
    const Interval seen =
        row_tiles() == 1 ? whole_.keys : keys_seen(first_row / group_size, last_row / group_size);
    return {first_row,
            {greater(seen.begin, whole_.first_key() + steps.begin * Config::kTileKeys),
             lesser(seen.end, whole_.first_key() + steps.end * Config::kTileKeys)},
            splits};
  }

  const Params& params_;
  rules::Sequence sequence_;
  int rows_;
  KvSplit<Config> whole_;
  int steps_;
};

}  // namespace foveal::decode
