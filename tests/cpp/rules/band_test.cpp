#include "rules/band.h"

#include <gtest/gtest.h>

#include <limits>
#include <ostream>
#include <vector>

namespace foveal::rules {
namespace {

constexpr i64 kUnlimited = Band::kUnlimited;

struct Case {
  int queries;
  int keys;
  i64 diagonal;
  Band band;

  /// The definition, in arithmetic too wide to overflow.
  [[nodiscard]] bool sees(int query, int key) const {
    const __int128_t distance = static_cast<__int128_t>(key) - query - diagonal;
    return query < queries && key < keys && (band.left == kUnlimited || -band.left <= distance) &&
           (band.right == kUnlimited || distance <= band.right);
  }

  [[nodiscard]] i64 count_visible(Interval query_range, Interval key_range) const {
    i64 count = 0;
    for (int query = query_range.begin; query < query_range.end; ++query) {
      for (int key = key_range.begin; key < key_range.end; ++key) count += sees(query, key) ? 1 : 0;
    }
    return count;
  }

  [[nodiscard]] BandMask mask() const {
    return {band, {.diagonal = diagonal, .queries = {.length = queries}, .keys = {.length = keys}}};
  }

  friend std::ostream& operator<<(std::ostream& out, const Case& c) {
    return out << c.queries << " queries, " << c.keys << " keys, diagonal " << c.diagonal << ", window "
               << c.band.left << ", " << c.band.right;
  }
};

std::vector<Case> combine(const std::vector<int>& lengths, const std::vector<i64>& diagonals,
                          const std::vector<i64>& limits) {
  std::vector<Case> cases;
  for (const int queries : lengths) {
    for (const int keys : lengths) {
      for (const i64 diagonal : diagonals) {
        for (const i64 left : limits) {
          for (const i64 right : limits) cases.push_back({queries, keys, diagonal, {left, right}});
        }
      }
    }
  }
  return cases;
}

std::vector<Case> small_cases() {
  std::vector<Case> cases = combine({0, 1, 4, 7, 8, 13}, {-14, -13, -8, -5, -1, 0, 1, 3, 4, 12, 13, 20},
                                    {0, 1, 3, 4, 9, kUnlimited});
  // A huge window can bring a huge diagonal back within reach of the sequence.
  constexpr i64 kWraps = 1LL << 32;
  const std::vector<Case> extreme = combine(
      {5, 8},
      {-kMaxDiagonal - kMaxRows, -kMaxDiagonal, -kWraps, -kMaxRows, 0, kMaxRows, kWraps, kMaxDiagonal},
      {0, kMaxRows - 2, kMaxRows + 2, std::numeric_limits<int>::max(), kWraps - 3, kWraps + 3,
       kMaxDiagonal - 1, kUnlimited - 1, kUnlimited});
  cases.insert(cases.end(), extreme.begin(), extreme.end());
  return cases;
}

Interval tile_at(int tile, int size) { return {tile * size, (tile + 1) * size}; }

/// Checks that `range` visits exactly the tiles with something visible, and calls exactly those partial in
/// which fewer than `full` elements are.
template <class CountVisible>
testing::AssertionResult is_exact(const TileRange& range, int tiles, i64 full, CountVisible count_visible) {
  int step = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    const i64 visible = count_visible(tile);
    if (visible == 0) continue;
    if (step == range.steps() || range.tile(step) != tile) {
      return testing::AssertionFailure() << "step " << step << " should visit tile " << tile;
    }
    if (range.partial(step) != (visible < full)) {
      return testing::AssertionFailure() << "tile " << tile << " shows " << visible << " of " << full;
    }
    ++step;
  }
  if (step != range.steps()) return testing::AssertionFailure() << range.steps() << " steps, not " << step;
  return testing::AssertionSuccess();
}

TEST(BandMask, ElementTestsMatchTheDefinition) {
  for (const Case& c : small_cases()) {
    const BandMask mask = c.mask();
    for (int query = 0; query < c.queries + 3; ++query) {
      for (int key = 0; key < c.keys + 3; ++key) {
        const bool expected = c.sees(query, key);
        ASSERT_EQ(mask.visible(query, key), expected) << c << " at " << query << ", " << key;
        ASSERT_EQ(mask.queries_of(key).contains(query), expected) << c << " at " << query << ", " << key;
        ASSERT_EQ(query < c.queries && mask.keys_of(query).contains(key), expected) << c;
      }
    }
  }
}

TEST(BandMask, TheKeysInUseAreThoseThatAQuerySees) {
  for (const Case& c : small_cases()) {
    for (const i64 edge : {i64{-3}, i64{2}, kMaxDiagonal}) {
      BandMask mask = c.mask();
      mask.limit_right(edge);
      Interval expected{};
      for (int key = 0; key < c.keys; ++key) {
        const auto first_query = static_cast<int>(greater<i64>(key - edge, 0));
        if (c.count_visible({first_query, c.queries}, {key, key + 1}) == 0) continue;
        expected = {expected.size() > 0 ? expected.begin : key, key + 1};
      }
      ASSERT_EQ(mask.keys_in_use().begin, expected.begin) << c << ", edge " << edge;
      ASSERT_EQ(mask.keys_in_use().end, expected.end) << c << ", edge " << edge;
    }
  }
}

TEST(BandMask, KeyTilesAreExactlyThoseWithAVisibleKey) {
  for (const Case& c : small_cases()) {
    for (const int block_size : {1, 3, 4, 16}) {
      for (const int tile_size : {1, 2, 4, 5}) {
        for (int block = 0; block <= ceil_div(c.queries, block_size); ++block) {
          const Interval queries = tile_at(block, block_size);
          // Queries past the end do not make a tile partial.
          const i64 rows = Interval{queries.begin, lesser(queries.end, c.queries)}.size();
          ASSERT_TRUE(is_exact(c.mask().key_tiles(queries, tile_size), ceil_div(c.keys, tile_size),
                               rows * tile_size,
                               [&](int tile) { return c.count_visible(queries, tile_at(tile, tile_size)); }))
              << c << ", block " << block << " of size " << block_size << ", tile size " << tile_size;
        }
      }
    }
  }
}

TEST(BandMask, QueryTilesAreExactlyThoseThatSeeAKey) {
  for (const Case& c : small_cases()) {
    for (const int block_size : {1, 3, 4, 16}) {
      for (const int tile_size : {1, 2, 4, 5}) {
        for (int block = 0; block <= ceil_div(c.keys, block_size); ++block) {
          const Interval keys = tile_at(block, block_size);
          ASSERT_TRUE(is_exact(c.mask().query_tiles(keys, tile_size), ceil_div(c.queries, tile_size),
                               i64{block_size} * tile_size,
                               [&](int tile) { return c.count_visible(tile_at(tile, tile_size), keys); }))
              << c << ", block " << block << " of size " << block_size << ", tile size " << tile_size;
        }
      }
    }
  }
}

TEST(BandMask, LimitRightAlsoHidesWhatLiesPastItsDiagonal) {
  for (const Case& c : combine({1, 7, 13}, {-5, 0, 3}, {0, 4, kUnlimited})) {
    for (const i64 edge : {-kMaxDiagonal, i64{-13}, i64{-2}, i64{0}, i64{5}, i64{1} << 32}) {
      BandMask mask = c.mask();
      mask.limit_right(edge);
      const auto count_visible = [&](int query, Interval keys) {
        return c.count_visible({query, query + 1},
                               {keys.begin, static_cast<int>(clamped<i64>(query + edge + 1, 0, keys.end))});
      };
      for (int query = 0; query < c.queries; ++query) {
        ASSERT_TRUE(is_exact(mask.key_tiles({query, query + 1}, 4), ceil_div(c.keys, 4), 4,
                             [&](int tile) { return count_visible(query, tile_at(tile, 4)); }))
            << c << ", edge " << edge;
        for (int key = 0; key < c.keys; ++key) {
          const bool expected = c.sees(query, key) && key <= query + edge;
          ASSERT_EQ(mask.visible(query, key), expected) << c << ", edge " << edge;
          ASSERT_EQ(mask.queries_of(key).contains(query), expected) << c << ", edge " << edge;
        }
      }
    }
  }
}

TEST(BandMask, TheLongestSequencesDoNotOverflow) {
  const std::vector<int> positions{0, 1, kMaxRows / 2, kMaxRows - 2, kMaxRows - 1};
  for (const Case& c :
       combine({kMaxRows}, {-kMaxDiagonal, -kMaxRows, 1 - kMaxRows, 0, kMaxRows - 1, kMaxRows},
               {0, 1, kMaxRows - 1, kMaxRows, kUnlimited})) {
    for (const int query : positions) {
      for (const int key : positions) {
        ASSERT_EQ(c.mask().visible(query, key), c.sees(query, key)) << c;
        ASSERT_EQ(c.mask().queries_of(key).contains(query), c.sees(query, key)) << c;
      }
    }
  }
}

TEST(BandMask, TheLastCausalBlockOfTheLongestSequenceHasOnePartialTile) {
  const BandMask mask = Case{kMaxRows, kMaxRows, 0, {.right = 0}}.mask();
  const TileRange range = mask.key_tiles({kMaxRows - 128, kMaxRows}, 128);
  ASSERT_EQ(range.steps(), kMaxRows / 128);
  EXPECT_FALSE(range.partial(0));
  EXPECT_FALSE(range.partial(range.steps() - 2));
  EXPECT_TRUE(range.partial(range.steps() - 1));
}

}  // namespace
}  // namespace foveal::rules
