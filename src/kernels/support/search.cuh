// Finds the sequence that a row or a tile of a packed tensor belongs to.
#pragma once

#include "kernels/backward_workspace.h"
#include "kernels/ptx/thread.cuh"

namespace foveal::support {

/// The last batch entry for which `starts_in_time` holds, or 0.
template <class Predicate>
FOVEAL_DEVICE int last_batch_where(int batch_size, Predicate starts_in_time) {
  int low = 0;
  for (int high = batch_size; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (starts_in_time(middle) ? low : high) = middle;
  }
  return low;
}

/// The query tile and head that a record of the backward workspace describes.
template <int kQueries>
struct RecordPlace {
  rules::Sequence sequence;
  int head;
  int first_row;

  FOVEAL_DEVICE RecordPlace(const Attention& attention, int record) : head(record % attention.query_heads) {
    const rules::Layout& layout = attention.sequences.queries;
    const int tile = record / attention.query_heads;
    const auto first_tile = [&](int batch) {
      return static_cast<int>(QueryTiles{kQueries}.first(layout, batch, layout.span(batch).start));
    };
    const int batch = layout.packed() ? last_batch_where(attention.sequences.batch_size,
                                                         [&](int other) { return first_tile(other) <= tile; })
                                      : tile / ceil_div(layout.rows, kQueries);
    sequence = attention.sequences[batch];
    const int own_tile = tile - first_tile(batch);
    first_row = own_tile >= 0 && own_tile < ceil_div(sequence.queries.length, kQueries) ? own_tile * kQueries : -1;
  }

  /// False for a record in a gap between sequences.
  [[nodiscard]] FOVEAL_DEVICE bool exists() const { return first_row >= 0; }
};

}  // namespace foveal::support
