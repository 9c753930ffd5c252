// The usual order of work, in which an item's number alone says where it lies.
#pragma once

#include "kernels/schedule/work.h"
#include "rules/divisor.h"

namespace foveal {

/// Heads go one after another, so that blocks running together share their streamed tiles in L2. Only the
/// last few go side by side, costliest tiles first, so that all blocks finish together.
template <class Count>
struct TileOrder {
  struct Pick {
    int head;
    int tile;
  };

  Count tiles = 1;
  int plain_heads = 0;
  Count sorted_heads = 1;
  bool last_first = false;

  FOVEAL_PORTABLE Pick operator[](int item) const {
    const int sorted_item = item - plain_heads * tiles;
    const bool sorted = sorted_item >= 0;
    const int number = sorted ? sorted_item : item;
    // One division serves both cases.
    const Count period = sorted ? sorted_heads : tiles;
    const int rank = sorted ? number / period : number % period;
    return {sorted ? plain_heads + number % period : number / period, last_first ? tiles - 1 - rank : rank};
  }
};

struct SequenceHead {
  int batch;
  int head;
};

/// `number` counts heads over all sequences. The `period` is the size of the axis that runs first.
template <class Count>
FOVEAL_PORTABLE SequenceHead sequence_head(int number, const Count& period, bool batch_first) {
  const int slow = number / period;
  const int fast = number % period;
  return batch_first ? SequenceHead{fast, slow} : SequenceHead{slow, fast};
}

/// For sequences that are all alike, with no ordered reduction and no tile-count pre-pass. A block's first
/// loads wait for its first item, so the host works out all that it can.
struct RegularSchedule {
  /// Counts every part. 0 if the schedule is not regular.
  int items = 0;
  /// Every tile is split into this many.
  Divisor parts{};
  /// Counts heads over all sequences.
  TileOrder<Divisor> order{};
  /// What the order's heads and tiles stand for, if they are those of a Portion.
  int first_head = 0;
  int first_tile = 0;
  int tile_stride = 1;
  /// As for `sequence_head`.
  Divisor period{};
  bool batch_first = false;
  Divisor inner_size{};
  /// All but its coordinates hold for every sequence.
  rules::Sequence sequence{};

  [[nodiscard]] FOVEAL_PORTABLE bool given() const { return items > 0; }

  /// Leaves `steps` to the caller.
  [[nodiscard]] FOVEAL_PORTABLE Work work(int item, int tile_rows) const {
    const bool exists = item < items;
    const int number = exists ? item : 0;
    const auto pick = order[number / parts];
    const SequenceHead place = sequence_head(first_head + pick.head, period, batch_first);
    Work found{sequence, place.head,
               exists ? (first_tile + pick.tile * tile_stride) * tile_rows : Work::kNoneLeft};
    found.sequence.batch = place.batch;
    found.sequence.outer = found.sequence.batch / inner_size;
    found.sequence.inner = found.sequence.batch % inner_size;
    found.part = {number % parts, parts, number};
    return found;
  }
};

}  // namespace foveal
