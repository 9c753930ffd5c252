// The steps of an item under key_indices. Its rows are heads of one query, and a step is a run of that
// query's entries.
#pragma once

#include "kernels/schedule/work.h"
#include "kernels/scores/attention.h"
#include "kernels/scores/place.cuh"

namespace foveal {

/// An item's sequence is cut short after its query, so that a tile's spare rows count as padding.
FOVEAL_DEVICE i64 named_entry(const Attention& attention, const Work& work, int slot) {
  return attention.key_indices.at(work.sequence, work.sequence.queries.length - 1,
                                  work.head / attention.group_size, slot);
}

template <class Config>
class ListWalk {
 public:
  FOVEAL_DEVICE ListWalk(const Attention& attention, const Work& work) : attention_(attention), work_(work) {}

  /// Those of this work's part. A short sequence's list ends in negative entries, which take no step. All
  /// lanes take part.
  [[nodiscard]] FOVEAL_DEVICE int count_steps() const {
    constexpr int kInFlight = 4;
    int last = -1;
    FOVEAL_NO_UNROLL
    for (int end = attention_.key_indices.count; end > 0 && last < 0; end -= kInFlight * ptx::kWarpSize) {
      FOVEAL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int slot = end - 1 - i * ptx::kWarpSize - ptx::lane();
        if (named_entry(attention_, work_, greater(slot, 0)) >= 0) last = greater(last, slot);
      }
      last = ptx::max_in_warp(last);
    }
    return steps_of_part(ceil_div(last + 1, Config::kTileKeys), work_.part.index, work_.part.count);
  }

  /// Calls visit(step, index). The steps go last to first, as in TileWalk.
  template <class Visit>
  FOVEAL_DEVICE void for_each(Visit visit) const {
    FOVEAL_NO_UNROLL
    for (int index = 0; index < work_.steps; ++index) {
      const int tile = work_.part.index + (work_.steps - 1 - index) * work_.part.count;
      visit(Step{tile * Config::kTileKeys, work_.head, 0}, index);
    }
  }

 private:
  const Attention& attention_;
  const Work& work_;
};

}  // namespace foveal
