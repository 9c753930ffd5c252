// A mask that hides each key from up to two intervals of queries. It applies on top of a band.
#pragma once

#include "rules/band.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// The queries from which one key is hidden.
struct alignas(16) HiddenQueries {
  Interval intervals[2] = {};

  [[nodiscard]] FOVEAL_PORTABLE bool hides(int query) const {
    return intervals[0].contains(query) || intervals[1].contains(query);
  }
};

/// Sums up a tile of keys, so that any tile of queries can be classified against it at once.
struct alignas(16) ColumnBounds {
  /// For each of the two intervals: the queries in it for every key, and a range that holds all in it for
  /// any.
  Interval always[2] = {{0, kMaxRows}, {0, kMaxRows}};
  Interval ever[2] = {{kMaxRows, 0}, {kMaxRows, 0}};

  FOVEAL_PORTABLE static ColumnBounds of(const HiddenQueries& key) {
    ColumnBounds bounds;
    for (int i = 0; i < 2; ++i) {
      bounds.always[i] = key.intervals[i];
      if (key.intervals[i].size() > 0) bounds.ever[i] = key.intervals[i];
    }
    return bounds;
  }

  FOVEAL_PORTABLE void include(const ColumnBounds& other) {
    for (int i = 0; i < 2; ++i) {
      always[i] = {greater(always[i].begin, other.always[i].begin),
                   lesser(always[i].end, other.always[i].end)};
      ever[i] = {lesser(ever[i].begin, other.ever[i].begin), greater(ever[i].end, other.ever[i].end)};
    }
  }

  /// `queries` is not empty.
  [[nodiscard]] FOVEAL_PORTABLE TileClass classify(Interval queries) const {
    const auto covers = [&](Interval hidden) {
      return hidden.begin <= queries.begin && queries.end <= hidden.end;
    };
    if (covers(always[0]) || covers(always[1])) return TileClass::hidden;
    return may_hide(0, queries) || may_hide(1, queries) ? TileClass::partial : TileClass::whole;
  }

  /// Whether that one of the two intervals may hide some key from some of the queries.
  [[nodiscard]] FOVEAL_PORTABLE bool may_hide(int interval, Interval queries) const {
    return ever[interval].begin < queries.end && queries.begin < ever[interval].end;
  }
};

/// The order in which a column mask's intervals count the queries. In a tree of tokens, those that see a key
/// are an interval only when they are ranked depth first. The caller's tensor [batches, count] may hold any
/// values.
struct QueryRanks {
  /// 0 if there is no such tensor.
  int count = 0;
  /// Its own stride is 1; the two below are the tensor's.
  IndexArray values{};
  i64 batch_stride = 0;
  i64 query_stride = 0;

  /// Whether a sequence's queries may have other ranks than their own indices.
  [[nodiscard]] FOVEAL_PORTABLE bool reorder(int batch) const { return count > 0 && at(batch, 0) >= 0; }

  [[nodiscard]] FOVEAL_PORTABLE int of(int batch, int query) const {
    return query < count && reorder(batch) ? static_cast<int>(clamped<i64>(at(batch, query), 0, count - 1))
                                           : query;
  }

  /// An interval that holds the ranks of all these queries.
  [[nodiscard]] FOVEAL_PORTABLE Interval around(int batch, Interval queries) const {
    return queries.begin < count && reorder(batch) ? Interval{0, greater(queries.end, count)} : queries;
  }

 private:
  [[nodiscard]] FOVEAL_PORTABLE i64 at(int batch, int query) const {
    return values[batch * batch_stride + query * query_stride];
  }
};

/// The caller's tensor [batches, heads, keys, 4], which may hold any values.
struct ColumnMask {
  /// 0 if there is no such mask.
  int heads = 0;
  /// 1 or the batch size.
  int batches = 0;
  int keys = 0;
  /// Its own stride is 1; the four below are the tensor's, with 0 for an axis of size 1.
  IndexArray values{};
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 key_stride = 0;
  i64 bound_stride = 0;
  bool causal = false;
  bool bottom_right = false;
  QueryRanks ranks{};

  [[nodiscard]] FOVEAL_PORTABLE bool given() const { return heads != 0; }

  /// In local positions, within [0, kMaxRows]. Query head h has mask head h / (query heads / heads).
  [[nodiscard]] FOVEAL_PORTABLE HiddenQueries hidden(const Origin& origin, int batch, int mask_head,
                                                     int key) const {
    const auto bound = [&](int index) {
      const i64 global =
          values[batch * batch_stride + mask_head * head_stride + key * key_stride + index * bound_stride];
      return static_cast<int>(clamped<i64>(global, origin.query, i64{origin.query} + kMaxRows) -
                              origin.query);
    };
    return {{{bound(0), bound(1)}, {bound(2), bound(3)}}};
  }

  [[nodiscard]] FOVEAL_PORTABLE const void* address(int batch, int mask_head, int key) const {
    const i64 at = batch * batch_stride + mask_head * head_stride + key * key_stride;
    return static_cast<const char*>(values.data) + at * (values.is_int64 ? 8 : 4);
  }

  /// The call's band, narrowed by this mask's own causal edge. Right for an absent mask too.
  [[nodiscard]] FOVEAL_PORTABLE BandMask band(const Band& call_band, const Origin& origin,
                                              const Sequence& sequence) const {
    BandMask mask(call_band, sequence);
    const i64 diagonal =
        bottom_right ? sequence.keys.length - sequence.queries.length : origin.query - origin.key;
    if (causal) mask.limit_right(diagonal);
    return mask;
  }
};

}  // namespace foveal::rules
