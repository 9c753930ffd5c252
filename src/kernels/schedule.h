// The order in which persistent blocks take their work. One item is one tile of one head of one sequence.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal {

struct Work {
  rules::Sequence sequence{};
  int head = 0;
  /// The tile's first row within its sequence; negative when no work is left.
  int first_row = -1;

  [[nodiscard]] FOVEAL_PORTABLE bool exists() const { return first_row >= 0; }
};

/// What the planning kernel leaves in the workspace.
struct ScheduleState {
  /// How many items have been claimed beyond each block's first.
  int claimed;
  /// Ragged batches only: the entries of the list in use, and whether any two sequences share rows.
  int entries;
  int overlapping;
};

/// A ragged batch is listed longest sequence first, with one entry for each tile.
struct ListEntry {
  int batch;
  /// Where this sequence's entries begin.
  int first;
};

struct Schedule {
  /// Null: blocks take every grid-th item, which suits work of equal sizes.
  ScheduleState* state = nullptr;
  /// Null: every sequence has `tiles` tiles. Otherwise `tiles` is the list's capacity.
  ListEntry* list = nullptr;
  int tiles = 0;
  int heads = 0;
  int tile_rows = 0;
  bool owns_keys = false;
  /// Whether a head's last tile costs more than its first.
  bool last_first = false;
  /// About how many items at the end are sorted by cost.
  int sorted_items = 0;

  [[nodiscard]] FOVEAL_PORTABLE const rules::Layout& owned(const rules::Sequences& sequences) const {
    return owns_keys ? sequences.keys : sequences.queries;
  }

  [[nodiscard]] FOVEAL_PORTABLE int tiles_of(const rules::Sequence& sequence) const {
    return ceil_div((owns_keys ? sequence.keys : sequence.queries).length, tile_rows);
  }

  [[nodiscard]] FOVEAL_PORTABLE Work work(const rules::Sequences& sequences, int item) const {
    if (list == nullptr) {
      const int all_heads = sequences.batch_size * heads;
      if (item >= all_heads * tiles) return {};
      const Pick pick = order(item, all_heads, tiles);
      return {sequences[pick.head / heads], pick.head % heads, pick.tile * tile_rows};
    }
    if (item / heads >= state->entries) return {};
    const ListEntry entry = list[item / heads];
    const rules::Sequence sequence = sequences[entry.batch];
    const Pick pick = order(item - entry.first * heads, heads, tiles_of(sequence));
    return {sequence, pick.head, pick.tile * tile_rows};
  }

 private:
  struct Pick {
    int head;
    int tile;
  };

  /// Heads go one after another, so that blocks running together share their streamed tiles in L2. Only the
  /// last few go side by side, costliest tiles first, so that all blocks finish together.
  [[nodiscard]] FOVEAL_PORTABLE Pick order(int item, int head_count, int tile_count) const {
    const int sorted_heads = clamped(sorted_items / tile_count, 1, head_count);
    const int plain_heads = head_count - sorted_heads;
    const int sorted_item = item - plain_heads * tile_count;
    const int head = sorted_item < 0 ? item / tile_count : plain_heads + sorted_item % sorted_heads;
    const int rank = sorted_item < 0 ? item % tile_count : sorted_item / sorted_heads;
    return {head, last_first ? tile_count - 1 - rank : rank};
  }
};

}  // namespace foveal
