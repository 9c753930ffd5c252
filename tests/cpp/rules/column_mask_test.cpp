#include "rules/column_mask.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <vector>

namespace foveal::rules {
namespace {

using Keys = std::vector<HiddenQueries>;
using Ends = std::array<int, 4>;

Ends ends(const HiddenQueries& key) {
  return {key.intervals[0].begin, key.intervals[0].end, key.intervals[1].begin, key.intervals[1].end};
}

TileClass classify(const Keys& keys, Interval queries) {
  ColumnBounds bounds;
  for (const HiddenQueries& key : keys) bounds.include(ColumnBounds::of(key));
  return bounds.classify(queries);
}

TileClass classify_by_counting(const Keys& keys, Interval queries) {
  int hidden = 0;
  for (const HiddenQueries& key : keys) {
    for (int query = queries.begin; query < queries.end; ++query) hidden += key.hides(query) ? 1 : 0;
  }
  if (hidden == 0) return TileClass::whole;
  return hidden == queries.size() * std::ssize(keys) ? TileClass::hidden : TileClass::partial;
}

TEST(ColumnBounds, IsRightOrSaysPartial) {
  std::mt19937 random(3);
  const auto below = [&](int limit) { return std::uniform_int_distribution(0, limit - 1)(random); };
  std::map<TileClass, int> answers;
  for (int trial = 0; trial < 50'000; ++trial) {
    Keys keys(1 + below(3));
    for (HiddenQueries& key : keys) key = {{{below(10), below(13)}, {below(13), below(13)}}};
    const int first = below(12);
    const Interval queries{first, first + 1 + below(4)};
    const TileClass answer = classify(keys, queries);
    ++answers[answer];
    if (answer != TileClass::partial) {
      ASSERT_EQ(answer, classify_by_counting(keys, queries)) << "trial " << trial;
    }
  }
  EXPECT_GT(answers[TileClass::hidden], 1000);
  EXPECT_GT(answers[TileClass::whole], 1000);
}

TEST(ColumnBounds, IsExactForDocuments) {
  const std::array boundaries{0, 5, 6, 16, 24};
  Keys all;
  for (std::size_t document = 1; document < boundaries.size(); ++document) {
    all.resize(boundaries[document], {{{0, boundaries[document - 1]}, {boundaries[document], kMaxRows}}});
  }
  for (int key = 0; key < 24; key += 4) {
    const Keys tile(all.begin() + key, all.begin() + key + 4);
    for (int query = 0; query < 24; query += 2) {
      EXPECT_EQ(classify(tile, {query, query + 2}), classify_by_counting(tile, {query, query + 2}))
          << query << ", " << key;
    }
  }
}

TEST(ColumnBounds, AnEmptyIntervalHidesNothingWhereverItLies) {
  EXPECT_EQ(classify({{{{3, 3}, {6, 2}}}, {{{5, 5}, {0, 0}}}}, {0, 8}), TileClass::whole);
}

TEST(ColumnMask, ReadsThroughItsStrides) {
  std::array<int, 64> values{};
  std::iota(values.begin(), values.end(), 0);
  const ColumnMask mask{.values = {.data = values.data()},
                        .batch_stride = 1,
                        .head_stride = 2,
                        .key_stride = 4,
                        .bound_stride = 16};
  EXPECT_EQ(ends(mask.hidden({}, 1, 1, 2)), (Ends{11, 27, 43, 59}));
}

TEST(ColumnMask, MakesAnyValuesLocalAndBounded) {
  using Limits = std::numeric_limits<std::int64_t>;
  const std::array<std::int64_t, 4> values{Limits::min(), 30, 7, Limits::max()};
  const ColumnMask mask{.values = {.data = values.data(), .is_int64 = true}, .bound_stride = 1};
  EXPECT_EQ(ends(mask.hidden({}, 0, 0, 0)), (Ends{0, 30, 7, kMaxRows}));
  EXPECT_EQ(ends(mask.hidden({.query = 10}, 0, 0, 0)), (Ends{0, 20, 0, kMaxRows}));
}

TEST(ColumnMask, ItsCausalEdgeIgnoresTheCallsDiagonal) {
  const Sequence sequence{.diagonal = 1, .queries = {.length = 4}, .keys = {.length = 9}};
  const auto keys_seen = [&](const ColumnMask& mask, const Band& band = {}, const Origin& origin = {}) {
    return mask.band(band, origin, sequence).keys_of(1).end;
  };
  EXPECT_EQ(keys_seen({}), 9);
  EXPECT_EQ(keys_seen({.causal = true}), 2);
  EXPECT_EQ(keys_seen({.causal = true}, {}, {.query = 5, .key = 2}), 5);
  EXPECT_EQ(keys_seen({.causal = true, .bottom_right = true}), 7);
  EXPECT_EQ(keys_seen({.causal = true, .bottom_right = true}, {.right = 0}), 3);
}

}  // namespace
}  // namespace foveal::rules
