// Mask: which key tiles a block of queries visits (and the reverse), which of them are partial, and the
// test for one element. A mask is made for one sequence, and all positions count from that sequence's start.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// Query i sees keys i + diagonal - left to i + diagonal + right. Causal attention is right = 0.
struct Band {
  /// Stands for "no limit", and for any limit above it.
  static constexpr i64 kUnlimited = 2 * kMaxDiagonal;

  i64 left = kUnlimited;
  i64 right = kUnlimited;

  [[nodiscard]] FOVEAL_PORTABLE bool limited() const { return left != kUnlimited || right != kUnlimited; }
};

/// What a mask does to a tile. Two masks together give the lesser of their classes. `partial` is always a
/// safe answer.
enum class TileClass : unsigned char { hidden, partial, whole };

/// The tiles that one block visits, in rising order. Callers go by step number alone, so another mask may
/// answer with a list in place of a range.
struct TileRange {
  Interval tiles{};
  /// The tiles in which nothing is hidden.
  Interval whole{};

  [[nodiscard]] FOVEAL_PORTABLE int steps() const { return tiles.size(); }
  [[nodiscard]] FOVEAL_PORTABLE int tile(int step) const { return tiles.begin + step; }
  /// Whether that step's tile needs the element test.
  [[nodiscard]] FOVEAL_PORTABLE bool partial(int step) const { return !whole.contains(tile(step)); }
};

/// No mask, causal masks and sliding windows. It also hides what lies past the end of the sequence.
class BandMask {
 public:
  FOVEAL_PORTABLE BandMask(const Band& band, const Sequence& sequence)
      : queries_(sequence.queries.length),
        keys_(sequence.keys.length),
        lowest_(within_reach(sequence.diagonal - band.left)),
        highest_(within_reach(sequence.diagonal + band.right)) {}

  /// Also hides the keys beyond query + diagonal.
  FOVEAL_PORTABLE void limit_right(i64 diagonal) { highest_ = lesser(highest_, within_reach(diagonal)); }

  /// The keys that a query sees. A query past the end gets an answer too, which nobody stores.
  [[nodiscard]] FOVEAL_PORTABLE Interval keys_of(int query) const {
    return {greater(query + lowest_, 0), lesser(query + highest_ + 1, keys_)};
  }

  /// The keys that at least one query sees; {0, 0} if there are none. The others count as padding.
  [[nodiscard]] FOVEAL_PORTABLE Interval keys_in_use() const {
    const Interval keys{keys_of(0).begin, keys_of(queries_ - 1).end};
    return queries_ > 0 && lowest_ <= highest_ && keys.begin < keys.end ? keys : Interval{};
  }

  /// The queries that see a key; none if it lies past the end.
  [[nodiscard]] FOVEAL_PORTABLE Interval queries_of(int key) const {
    return {greater(key - highest_, 0), key < keys_ ? lesser(key - lowest_ + 1, queries_) : 0};
  }

  [[nodiscard]] FOVEAL_PORTABLE bool visible(int query, int key) const {
    return query < queries_ && keys_of(query).contains(key);
  }

  /// `queries` may reach past the end; those rows do not count.
  [[nodiscard]] FOVEAL_PORTABLE TileRange key_tiles(Interval queries, int tile_keys) const {
    const int last = lesser(queries.end, queries_) - 1;
    if (last < queries.begin || highest_ < lowest_) return {};
    return cover(keys_of(queries.begin), keys_of(last), tile_keys);
  }

  /// If `keys` reaches past the end, every tile is partial: those keys must add nothing to a query's
  /// gradient.
  [[nodiscard]] FOVEAL_PORTABLE TileRange query_tiles(Interval keys, int tile_queries) const {
    const int last = lesser(keys.end, keys_) - 1;
    if (last < keys.begin || highest_ < lowest_) return {};
    const TileRange range = cover(queries_of(keys.begin), queries_of(last), tile_queries);
    return keys.end > keys_ ? TileRange{.tiles = range.tiles} : range;
  }

 private:
  FOVEAL_PORTABLE static int within_reach(i64 distance) {
    return static_cast<int>(clamped<i64>(distance, -kMaxRows, kMaxRows));
  }

  /// The tiles for a block whose first and last rows see `first` and `last`. Both ends of a band only rise.
  FOVEAL_PORTABLE static TileRange cover(Interval first, Interval last, int tile_size) {
    if (last.end <= first.begin) return {};
    return {.tiles = {first.begin / tile_size, ceil_div(last.end, tile_size)},
            .whole = {ceil_div(last.begin, tile_size), greater(first.end, 0) / tile_size}};
  }

  int queries_;
  int keys_;
  /// The range of key - query that is visible.
  int lowest_;
  int highest_;
};

}  // namespace foveal::rules
