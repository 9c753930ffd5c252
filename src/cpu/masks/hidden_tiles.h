// Finds long runs of key tiles that a column mask hides from a block of queries. Were they tested one by one,
// short documents in a long row would take time quadratic in its length.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>
#include <vector>

#include "rules/column_mask.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::cpu {

inline constexpr rules::HiddenQueries kHiddenFromAll{{{0, rules::kMaxRows}, {}}};

/// The two longest intervals of queries that both hide. Which of a key's intervals comes first plays no part.
inline rules::HiddenQueries hidden_by_both(const rules::HiddenQueries& a, const rules::HiddenQueries& b) {
  Interval longest{};
  Interval second{};
  for (const Interval x : a.intervals) {
    for (const Interval y : b.intervals) {
      const Interval both{std::max(x.begin, y.begin), std::min(x.end, y.end)};
      if (both.begin >= longest.begin && both.end <= longest.end) continue;
      if (both.size() > second.size()) second = both;
      if (second.size() > longest.size()) std::swap(longest, second);
    }
  }
  return {{longest, second}};
}

/// A binary tree over one head's key tiles. Each node holds queries that see no key below it.
class HiddenTiles {
 public:
  explicit HiddenTiles(int tiles)
      : leaves_(std::bit_ceil(static_cast<std::size_t>(tiles))), nodes_(2 * leaves_, kHiddenFromAll) {}

  void set(int tile, const rules::HiddenQueries& hidden) { nodes_[leaves_ + tile] = hidden; }

  /// Call it once every tile is set.
  void sum_up() {
    for (std::size_t node = leaves_ - 1; node > 0; --node) {
      nodes_[node] = hidden_by_both(nodes_[2 * node], nodes_[2 * node + 1]);
    }
  }

  [[nodiscard]] bool hides(Interval queries, int tile) const { return covers(leaves_ + tile, queries); }

  /// Skips the largest hidden subtree that holds `tile`, and at least that tile itself.
  [[nodiscard]] int next_candidate(Interval queries, int tile) const {
    int width = 1;
    for (std::size_t node = (leaves_ + tile) / 2; node > 0 && covers(node, queries); node /= 2) width *= 2;
    return (tile / width + 1) * width;
  }

 private:
  [[nodiscard]] bool covers(std::size_t node, Interval queries) const {
    return std::ranges::any_of(nodes_[node].intervals, [&](Interval hidden) {
      return hidden.begin <= queries.begin && queries.end <= hidden.end;
    });
  }

  std::size_t leaves_;
  /// The root is node 1, and node n has children 2n and 2n + 1.
  std::vector<rules::HiddenQueries> nodes_;
};

}  // namespace foveal::cpu
