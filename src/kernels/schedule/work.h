// One item of a persistent block's work: one tile of one head of one sequence.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal {

/// A tile with too many steps for one block is split: part i takes steps i, i + count, i + 2 * count, ...
/// Where keys are summed in chunks, it takes the i-th of its sequence's chunks.
struct Part {
  int index = 0;
  int count = 1;
  /// Where a part leaves its partial sums. The parts of a tile have consecutive numbers.
  int number = 0;
};

/// How many of a tile's steps fall to part `index` of `parts`.
FOVEAL_PORTABLE int steps_of_part(int tile_steps, int index, int parts) {
  return (tile_steps - index + parts - 1) / parts;
}

struct Work {
  static constexpr int kNoneLeft = -1;
  static constexpr int kSkip = -2;

  rules::Sequence sequence{};
  /// If heads are packed, the first of them.
  int head = 0;
  /// The tile's first row within its sequence, or one of the two marks above.
  int first_row = kNoneLeft;
  /// How many tiles of the other side it streams.
  int steps = 0;
  /// How many of TileWalk's candidates are known to be hidden before the first step.
  int hidden_candidates = 0;
  Part part{};
  /// See rules::BandMask. The sequence's other keys may hold NaN.
  Interval keys_in_use{};

  [[nodiscard]] FOVEAL_PORTABLE bool exists() const { return first_row >= 0; }
};

}  // namespace foveal
