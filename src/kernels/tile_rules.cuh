// Applies the rules (mask, score and dropout) to tiles in registers.
#pragma once

#include "kernels/params.h"
#include "kernels/tiles/fragment.cuh"
#include "rules/dropout.h"

namespace foveal {

/// Where a thread's part of a score tile lies. The tile is transposed when its rows are keys.
template <bool kTransposed>
struct TilePlace {
  /// The upper of this thread's two rows, and the tile's first column.
  int row;
  int column;

  [[nodiscard]] FOVEAL_DEVICE int query(int half, int slot) const {
    return kTransposed ? column + column_of(slot) : row + 8 * half;
  }
  [[nodiscard]] FOVEAL_DEVICE int key(int half, int slot) const {
    return kTransposed ? row + 8 * half : column + column_of(slot);
  }
};

/// The rules for one head of one sequence. Config names the types Mask, Score and Dropout.
template <class Config>
class TileRules {
 public:
  FOVEAL_DEVICE TileRules(const Attention& attention, const rules::Sequence& sequence, int head)
      : attention_(attention), sequence_(sequence), score_(attention.score, sequence, head), dropout_(sequence, head) {}

  /// A score is a logit times this. Leaving a plain scale to the softmax saves a multiplication for each score.
  [[nodiscard]] FOVEAL_DEVICE float unit() const { return Score::kProportional ? attention_.score.scale : 1; }

  [[nodiscard]] FOVEAL_DEVICE float dropout_gain() const { return dropout_.gain(); }

  /// Turns dot products into logits in place, with -inf for hidden pairs.
  template <int kColumns, bool kTransposed>
  FOVEAL_DEVICE void make_logits(Accumulator<kColumns>& tile, TilePlace<kTransposed> place, bool partial) const {
    if constexpr (!Score::kProportional) {
      tile.for_each([&](float& dot, int half, int slot) {
        dot = score_.apply(dot, place.query(half, slot), place.key(half, slot));
      });
    }
    if (partial) hide(tile, place);
  }

  /// Zeroes the elements that dropout drops.
  template <int kColumns, bool kTransposed>
  FOVEAL_DEVICE void drop(Accumulator<kColumns>& tile, TilePlace<kTransposed> place) const {
    tile.for_each([&](float& value, int half, int slot) {
      if (!dropout_.keeps(place.query(half, slot), place.key(half, slot))) value = 0;
    });
  }

  /// Turns the gradient of the probabilities into that of the dot products (less the scale), in place.
  /// `mean(half, slot)` is the probability-weighted mean of that gradient over the query's keys.
  template <int kColumns, bool kTransposed, class Mean>
  FOVEAL_DEVICE void differentiate(Accumulator<kColumns>& gradient, const Accumulator<kColumns>& probabilities,
                                   const Accumulator<kColumns>& dots, TilePlace<kTransposed> place,
                                   Mean mean) const {
    drop(gradient, place);
    gradient.for_each([&](float& value, int half, int slot) {
      value = probabilities(half, slot) * (value * dropout_.gain() - mean(half, slot)) *
              score_.slope(dots(half, slot));
    });
  }

 private:
  using Score = typename Config::Score;

  /// Tests go through a bit field because one instruction (R2P) turns several bits into predicates.
  template <int kColumns, bool kTransposed>
  FOVEAL_DEVICE void hide(Accumulator<kColumns>& tile, TilePlace<kTransposed> place) const {
    // Few tiles are partial, so the mask is made here and not kept in registers.
    const typename Config::Mask mask(attention_.band, sequence_);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = place.row + 8 * half;
      const Interval seen = kTransposed ? mask.queries_of(row) : mask.keys_of(row);
      const u32 visible = slots_within<kColumns>({seen.begin - place.column, seen.end - place.column});
      FOVEAL_UNROLL
      for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) {
        if ((visible & (1U << slot)) == 0) tile(half, slot) = -ptx::infinity();
      }
    }
  }

  const Attention& attention_;
  const rules::Sequence& sequence_;
  Score score_;
  typename Config::Dropout dropout_;
};

}  // namespace foveal
