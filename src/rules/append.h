// Where the tokens that are appended to a cache come from, and where they go.
#pragma once

#include "rules/pages.h"
#include "rules/portable.h"
#include "rules/search.h"
#include "rules/sequences.h"

namespace foveal::rules {

struct NewToken {
  int batch = 0;
  /// Along the row axis of k, v and q.
  int row = 0;
  /// In its sequence. Negative if the token belongs to none, or its position is out of range.
  int position = -1;
  /// A padded cache counts as one page for each sequence.
  PagedRow slot{};
  /// Whether the CPU would refuse its sequence's index values, or its own page.
  bool faulty = false;

  [[nodiscard]] FOVEAL_PORTABLE bool has_position() const { return position >= 0; }

  /// Of a head's first channel in k, v or q.
  [[nodiscard]] FOVEAL_PORTABLE i64 offset(const Strides& strides, int head) const {
    return strides.offset({.outer = batch}, head, row);
  }
};

/// The index arrays may hold any values.
struct NewTokens {
  int batch_size = 0;
  /// The rows of each batch entry or, with boundaries, of all together.
  int rows = 0;
  IndexArray boundaries{};
  /// Before the append.
  IndexArray lengths{};
  PageTable pages{};
  /// How many positions the cache has.
  int capacity = 0;
  /// How many positions both the cache and the rotary tables have.
  int positions = 0;

  [[nodiscard]] FOVEAL_PORTABLE int count() const { return boundaries.given() ? rows : batch_size * rows; }

  FOVEAL_PORTABLE NewToken operator[](int index) const {
    const bool packed = boundaries.given();
    const auto starts_in_time = [&](int batch) { return boundaries[batch] <= index; };
    NewToken token{.batch = packed ? last_batch_where(batch_size, starts_in_time) : index / rows,
                   .row = packed ? index : index % rows};
    const i64 first = packed ? boundaries[token.batch] : 0;
    const i64 end = packed ? boundaries[token.batch + 1] : rows;
    token.faulty = first < 0 || end < first || end > rows;
    if (token.faulty || token.row < first || token.row >= end) return token;

    const i64 length = lengths[token.batch];
    const i64 earlier = token.row - first;
    token.faulty = length < 0 || length > positions - (end - first);
    if (length < 0 || length >= capacity - earlier) return token;
    const auto position = static_cast<int>(length + earlier);
    if (position < positions) token.position = position;
    token.slot = pages.given() ? pages.locate(token.batch, position) : PagedRow{token.batch, position};
    token.faulty |= !token.slot.exists();
    return token;
  }
};

}  // namespace foveal::rules
