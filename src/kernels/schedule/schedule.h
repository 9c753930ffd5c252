// The order in which persistent blocks take their work.
#pragma once

#include "kernels/schedule/portion.h"
#include "kernels/schedule/regular.h"
#include "kernels/schedule/splitting.h"
#include "kernels/scores/attention.h"
#include "kernels/tiles/tile_numbers.h"

namespace foveal {

/// What the planning kernel leaves in the workspace.
struct ScheduleState {
  /// How many items have been claimed beyond each block's first.
  int claimed;
  /// The entries of the list in use.
  int entries;
  /// The parts that split tiles have between them.
  int parts;
  /// Whether sequences that shared a tile may have spoilt each other; see shared_tiles.cuh.
  int crosstalk;
  /// Whether two sequences share rows for which the pass writes results.
  int overlapping;
  /// In a backward: whether some sequence's index values are out of range.
  int out_of_range;
  /// After a tile-count pre-pass: the heavy items, and the steps above which a tile is among them.
  int heavy_items;
  int heavy_above;
};

/// Blocks would race to write rows that sequences share. The host cannot know without synchronising, so the
/// refusal takes the form of NaN in every result.
FOVEAL_PORTABLE bool is_refused(const ScheduleState* state) {
  return state != nullptr && state->overlapping != 0;
}

/// For a gradient that is summed over sequences, which one faulty sequence is enough to spoil.
FOVEAL_PORTABLE bool has_any_fault(const ScheduleState* state) {
  return is_refused(state) || (state != nullptr && state->out_of_range != 0);
}

/// A sequence of a ragged batch that has tiles.
struct alignas(16) ListedSequence {
  rules::Sequence sequence{};
  /// Each of its tiles is split into this many.
  int parts = 1;
  /// Where its entries begin, and the numbers of its parts.
  int first_entry = 0;
  int first_part = 0;
  TileSteps steps{};

  [[nodiscard]] FOVEAL_PORTABLE int entries() const { return steps.tiles * parts; }
};

/// A ragged batch is listed longest sequence first, with one entry for each tile or part. All heads share it.
struct TileList {
  /// Indices into `sequences`. Null if there is no list.
  int* entries = nullptr;
  ListedSequence* sequences = nullptr;
};

/// What the planning kernel needs to split tiles.
struct Splitting {
  /// Room for parts' sums; 0 if it may split no tile.
  int most_parts = 0;
  int blocks = 0;
  /// The streamed rows of a step.
  Divisor step_rows{};
  /// Whether a part is a chunk; see chunks.h.
  bool by_chunks = false;
  /// Each part leaves its Work here for passes/merge_parts.cuh.
  Work* works = nullptr;
};

/// A pre-pass counts each tile's steps under a sparse mask, where its place does not tell its cost.
struct CountedTile {
  int batch;
  int first_row;
  int steps;
  int hidden_candidates;
};

struct HeavyItem {
  CountedTile tile;
  int head;
  Part part;
};

struct TileCounts {
  /// A tile is heavy if it has over an eighth of a block's share of all steps, and is split into parts of at
  /// most two thirds of that share. That bounds the items, and the parts by kPartsPerBlock.
  static constexpr int kHeavyItemsPerBlock = 8 + kPartsPerBlock;

  /// [TileNumbers, heads]; null if there is no tile-count pre-pass.
  CountedTile* tiles = nullptr;
  int tile_count = 0;
  /// 1 if all heads have the same masks.
  int heads = 0;
  /// Heavy tiles are taken before all others. Null leaves them in their places.
  HeavyItem* heavy = nullptr;
};

/// Coordinates that are equal modulo these sizes form a reduction group, which one block works through in
/// order. That makes the sums of a broadcast bias's gradient repeatable. At full size, every reduction group
/// has one step.
struct ReductionGroups {
  int outer = 1;
  int inner = 1;
  int heads = 1;

  [[nodiscard]] FOVEAL_PORTABLE int count() const { return outer * inner * heads; }
};

struct Schedule {
  /// Where given, it takes the place of `work`.
  RegularSchedule regular{};
  /// Null: no block has more than two items, and they are dealt out.
  ScheduleState* state = nullptr;
  TileList list{};
  Splitting splitting{};
  TileCounts counts{};
  ReductionGroups reduction_groups{};
  int group_steps = 1;
  /// Without a list, no sequence has more.
  int tiles = 0;
  /// Heads that are packed into the same tiles count as one, here and in the Work that this gives.
  int heads = 0;
  TileNumbers numbers{};
  bool owns_keys = false;
  /// See shared_tiles.cuh. Needs a list.
  bool shares_tiles = false;
  /// Whether a head's last tile costs more than its first.
  bool last_first = false;
  /// Whether one head of all sequences comes before the next head, so that they meet their shared bias in L2.
  bool batch_first = false;
  /// About how many items at the end are sorted by cost.
  int sorted_items = 0;
  /// Sequences with fewer owned rows are left to another kernel. Needs a list.
  int fewest_rows = 0;

  [[nodiscard]] FOVEAL_PORTABLE const rules::Layout& owned(const rules::Sequences& sequences) const {
    return owns_keys ? sequences.keys : sequences.queries;
  }

  [[nodiscard]] FOVEAL_PORTABLE rules::Span owned(const rules::Sequence& sequence) const {
    return owns_keys ? sequence.keys : sequence.queries;
  }

  [[nodiscard]] FOVEAL_PORTABLE int tiles_of(const rules::Sequence& sequence) const {
    const int rows = owned(sequence).length;
    return rows < fewest_rows ? 0 : numbers.of(rows);
  }

  /// The second round goes backwards, which pairs the costliest item with the cheapest. No item follows that.
  [[nodiscard]] FOVEAL_PORTABLE static int dealt_after(int item, int blocks) {
    return item < blocks ? 2 * blocks - 1 - item : 2 * blocks;
  }

  /// For the host. Every tile must exist and be a reduction group of its own.
  FOVEAL_PORTABLE void make_regular(const rules::Sequences& sequences, int parts) {
    regular = {.items = reduction_groups.count() * tiles * parts,
               .parts = parts,
               .order = order<Divisor>(reduction_groups.count(), tiles),
               .period = batch_first ? sequences.batch_size : heads,
               .batch_first = batch_first,
               .inner_size = sequences.inner_size,
               .sequence = sequences[0]};
  }

  /// For the host. Keeps those items of a regular schedule that meet the portion's keys.
  FOVEAL_PORTABLE void narrow_to(const Portion& portion, int group_size) {
    const int members = owns_keys ? 1 : group_size;
    const int own_tiles = owns_keys ? portion.tiles_before(tiles) : tiles;
    regular.items = portion.heads * members * own_tiles * regular.parts;
    regular.order = order<Divisor>(portion.heads * members, own_tiles);
    regular.first_head = portion.first_head * members;
    if (owns_keys) regular.first_tile = portion.first_tile, regular.tile_stride = portion.tile_stride;
  }

  /// Leaves `steps` to the caller, unless there has been a tile-count pre-pass.
  [[nodiscard]] FOVEAL_PORTABLE Work work(const rules::Sequences& sequences, int item, int group_step,
                                          bool listed, bool counted) const {
    const int light_item = counted ? item - state->heavy_items : item;
    if (light_item < 0) return heavy_work(sequences, item);
    const Work light = listed ? listed_work(light_item) : grouped_work(sequences, light_item, group_step);
    return counted && light.exists() ? with_count(sequences, light) : light;
  }

 private:
  [[nodiscard]] FOVEAL_PORTABLE Work heavy_work(const rules::Sequences& sequences, int item) const {
    const HeavyItem heavy = counts.heavy[item];
    return {.sequence = sequences[heavy.tile.batch],
            .head = heavy.head,
            .first_row = heavy.tile.first_row,
            .steps = steps_of_part(heavy.tile.steps, heavy.part.index, heavy.part.count),
            .hidden_candidates = heavy.tile.hidden_candidates,
            .part = heavy.part};
  }

  [[nodiscard]] FOVEAL_PORTABLE Work with_count(const rules::Sequences& sequences, Work light) const {
    const rules::Sequence& sequence = light.sequence;
    const i64 number = numbers.first(owned(sequences), sequence.batch, owned(sequence).start) +
                       light.first_row / numbers.tile_rows;
    const CountedTile tile = counts.tiles[number * counts.heads + light.head % counts.heads];
    light.steps = tile.steps;
    light.hidden_candidates = tile.hidden_candidates;
    // Sequences that overlap, which is the caller's fault, share numbers. Another's count would hang the
    // block.
    const bool foreign = tile.batch != sequence.batch || tile.first_row != light.first_row;
    if (foreign || tile.steps > state->heavy_above) light.first_row = Work::kSkip;
    return light;
  }

  [[nodiscard]] FOVEAL_PORTABLE Work listed_work(int item) const {
    if (item / heads >= state->entries) return {};
    const ListedSequence listed = list.sequences[list.entries[item / heads]];
    const auto [head, entry] = order<int>(heads, listed.entries())[item - listed.first_entry * heads];
    return {
        .sequence = listed.sequence,
        .head = head,
        .first_row = entry / listed.parts * numbers.tile_rows,
        .part = {entry % listed.parts, listed.parts, listed.first_part + head * listed.entries() + entry}};
  }

  [[nodiscard]] FOVEAL_PORTABLE Work grouped_work(const rules::Sequences& sequences, int item,
                                                  int group_step) const {
    if (item >= reduction_groups.count() * tiles) return {};
    const auto pick = order<int>(reduction_groups.count(), tiles)[item];
    const SequenceHead place =
        group_steps == 1 ? sequence_head(pick.head, batch_first ? sequences.batch_size : heads, batch_first)
                         : member_of_group(sequences, pick.head, group_step);
    if (place.batch < 0) return {.first_row = Work::kSkip};
    const rules::Sequence sequence = sequences[place.batch];
    return {sequence, place.head,
            pick.tile < tiles_of(sequence) ? pick.tile * numbers.tile_rows : Work::kSkip};
  }

  /// The batch is -1 if the reduction group has no such step.
  [[nodiscard]] FOVEAL_PORTABLE SequenceHead member_of_group(const rules::Sequences& sequences,
                                                             int reduction_group, int group_step) const {
    bool inside = true;
    // Peels one axis off the reduction group's number and off the step's.
    const auto coordinate = [&](int modulus, int size) {
      int value = reduction_group % modulus;
      reduction_group /= modulus;
      const int axis_steps = ceil_div(size, modulus);
      value += group_step % axis_steps * modulus;
      group_step /= axis_steps;
      inside &= value < size;
      return value;
    };
    const int head = coordinate(reduction_groups.heads, heads);
    const int inner = coordinate(reduction_groups.inner, sequences.inner_size);
    const int outer = coordinate(reduction_groups.outer, sequences.batch_size / sequences.inner_size);
    return {inside ? outer * sequences.inner_size + inner : -1, head};
  }

  template <class Count>
  [[nodiscard]] FOVEAL_PORTABLE TileOrder<Count> order(int head_count, int tile_count) const {
    const int sorted_heads = clamped(sorted_items / tile_count, 1, head_count);
    return {tile_count, head_count - sorted_heads, sorted_heads, last_first};
  }
};

}  // namespace foveal
