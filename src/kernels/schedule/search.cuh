// Finds the sequence that a row or a tile of a packed tensor belongs to.
#pragma once

#include "kernels/ptx/thread.cuh"
#include "kernels/scores/attention.h"
#include "kernels/tiles/tile_numbers.h"
#include "rules/search.h"

namespace foveal {

/// The tile and head at an index of an array [TileNumbers, heads].
struct NumberedTile {
  rules::Sequence sequence;
  int head;
  int first_row;

  /// `layout` is one of the two in `sequences`.
  FOVEAL_DEVICE NumberedTile(const rules::Sequences& sequences, const rules::Layout& layout,
                             TileNumbers numbers, int heads, int index)
      : head(index % heads) {
    const int number = index / heads;
    const auto first_number = [&](int batch) {
      return static_cast<int>(numbers.first(layout, batch, layout.span(batch).start));
    };
    const auto starts_in_time = [&](int batch) { return first_number(batch) <= number; };
    const int batch = layout.packed() ? rules::last_batch_where(sequences.batch_size, starts_in_time)
                                      : number / numbers.of(layout.rows);
    sequence = sequences[batch];
    const int tile = number - first_number(batch);
    first_row = tile >= 0 && tile < numbers.of(layout.span(batch).length) ? tile * numbers.tile_rows : -1;
  }

  /// The query tile that a record of the backward workspace describes.
  FOVEAL_DEVICE NumberedTile(const Attention& attention, int tile_queries, int record)
      : NumberedTile(attention.sequences, attention.sequences.queries, {tile_queries}, attention.query_heads,
                     record) {}

  /// False for a number in a gap between sequences.
  [[nodiscard]] FOVEAL_DEVICE bool exists() const { return first_row >= 0; }
};

/// Splits a flat index into coordinates, fastest axis first.
template <class Index>
struct Unravel {
  Index rest;

  template <class Size>
  FOVEAL_DEVICE int operator()(const Size& size) {
    const int coordinate = static_cast<int>(rest % size);
    rest = rest / size;
    return coordinate;
  }
};

}  // namespace foveal
