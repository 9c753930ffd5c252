#include "cpu/masks/hidden_tiles.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>
#include <vector>

namespace foveal::cpu {
namespace {

using rules::HiddenQueries;

HiddenTiles tree_of(const std::vector<HiddenQueries>& tiles) {
  HiddenTiles tree(static_cast<int>(tiles.size()));
  for (int tile = 0; const HiddenQueries& hidden : tiles) tree.set(tile++, hidden);
  tree.sum_up();
  return tree;
}

/// The tiles at which a walk stops to look.
std::vector<int> candidates(const HiddenTiles& tree, Interval queries, int tiles) {
  std::vector<int> stops;
  for (int tile = 0; tile < tiles; tile = tree.next_candidate(queries, tile)) stops.push_back(tile);
  return stops;
}

TEST(HiddenTiles, OnlyHiddenTilesAreSkipped) {
  constexpr int kQueries = 12;
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed, cert-*): the test must repeat.
  const auto position = [&] { return static_cast<int>(random() % (kQueries + 1)); };
  int skipped = 0;
  for (int round = 0; round < 2000; ++round) {
    std::vector<HiddenQueries> tiles(1 + round % 21);
    for (HiddenQueries& tile : tiles) tile = {{{position() / 4, position()}, {position(), position() + 6}}};
    const HiddenTiles tree = tree_of(tiles);
    const int first = position();
    const Interval queries{first, first + 1 + round % 3};
    for (int tile = 0; tile < std::ssize(tiles); ++tile) {
      const int next = lesser(tree.next_candidate(queries, tile), static_cast<int>(tiles.size()));
      ASSERT_GT(next, tile);
      for (int passed = tree.hides(queries, tile) ? tile : tile + 1; passed < next; ++passed) {
        skipped += passed > tile ? 1 : 0;
        for (int query = queries.begin; query < queries.end; ++query) ASSERT_TRUE(tiles[passed].hides(query));
      }
    }
  }
  EXPECT_GT(skipped, 1000);
}

TEST(HiddenTiles, AWalkOverShortDocumentsStopsAtFewTiles) {
  constexpr int kLevels = 16;
  constexpr int kTiles = (1 << kLevels) - 77;
  constexpr int kDocument = 5 * 64;
  std::vector<HiddenQueries> tiles(kTiles);
  for (int tile = 0; tile < kTiles; ++tile) {
    const int start = tile / 5 * kDocument;
    tiles[tile] = {{{0, start}, {start + kDocument, rules::kMaxRows}}};
    // Neither padding between documents nor the order of a key's intervals may matter.
    if (tile % 35 == 4) tiles[tile] = kHiddenFromAll;
    if (tile % 3 == 0) std::swap(tiles[tile].intervals[0], tiles[tile].intervals[1]);
  }
  const HiddenTiles tree = tree_of(tiles);
  for (int query = 0; query < kTiles * 64; query += 99'968) {
    EXPECT_LE(candidates(tree, {query, query + 256}, kTiles).size(), 2 * kLevels + 10) << query;
  }
}

}  // namespace
}  // namespace foveal::cpu
