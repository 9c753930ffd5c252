// The numbering and layout of what the kernels of a backward pass hand to each other.
#include "kernels/backward/workspace.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <utility>
#include <vector>

namespace foveal {
namespace {

/// Numbers must rise through the batch, since kernels find a number's sequence by bisection. So none collide.
void check_numbers(const rules::Layout& layout, int batch_size, int tile_rows) {
  const TileNumbers numbers{tile_rows};
  i64 next_free = 0;
  for (int batch = 0; batch < batch_size; ++batch) {
    const rules::Span span = layout.span(batch);
    const i64 first = numbers.first(layout, batch, span.start);
    ASSERT_GE(first, next_free) << "batch " << batch;
    next_free = first + ceil_div(span.length, tile_rows);
  }
  ASSERT_LE(next_free, numbers.count(layout, batch_size));
}

TEST(TileNumbers, NeverCollideForAnyThreePackedSequencesInOrder) {
  constexpr int kChoices = 10;
  for (int choice = 0; choice < kChoices * kChoices * kChoices * kChoices; ++choice) {
    std::vector<int> boundaries;
    int end = 0;
    for (int rest = choice; boundaries.size() < 4; rest /= kChoices)
      boundaries.push_back(end += rest % kChoices);
    SCOPED_TRACE(testing::PrintToString(boundaries));
    ASSERT_NO_FATAL_FAILURE(check_numbers({.boundaries = {boundaries.data()}, .rows = end}, 3, 4));
  }
}

TEST(TileNumbers, NeverCollideWithGapsOrPadding) {
  constexpr int kBatch = 9;
  constexpr int kMostRows = 300;
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(0, most)(random); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int> boundaries{up_to(kMostRows)};
    std::vector<int> starts;
    std::vector<int> lengths;
    for (int batch = 0; batch < kBatch; ++batch) {
      const int room = up_to(kMostRows);
      boundaries.push_back(boundaries.back() + room);
      starts.push_back(up_to(1) * up_to(room));
      lengths.push_back(room - starts.back() - up_to(1) * up_to(room - starts.back()));
    }
    SCOPED_TRACE(trial);
    for (const int tile_rows : {48, 64, 128, 192}) {
      check_numbers({{boundaries.data()}, {starts.data()}, {lengths.data()}, boundaries.back()}, kBatch,
                    tile_rows);
      check_numbers({{}, {starts.data()}, {lengths.data()}, kMostRows}, kBatch, tile_rows);
    }
  }
}

TEST(TileNumbers, WasteAtMostOneForEachSequence) {
  const std::vector<int> boundaries{0, 64, 128, 640};
  EXPECT_EQ(TileNumbers{64}.count({.boundaries = {boundaries.data()}, .rows = 640}, 3), 10 + 3);
  EXPECT_EQ(TileNumbers{64}.count({.rows = 129}, 5), 5 * 3);
}

TEST(TileNumbers, NeverOutnumberTheRowsOfAPackedBatch) {
  const std::vector<int> boundaries(100'001);
  EXPECT_EQ(TileNumbers{64}.count({.boundaries = {boundaries.data()}, .rows = 640}, 100'000), 640);
}

TEST(TileNumbers, CountBeyond32Bits) {
  EXPECT_EQ(TileNumbers{64}.count({.rows = rules::kMaxRows}, 1 << 20), i64{1} << 43);
}

template <int kQueries>
void check_positions() {
  std::vector<int> queries(kQueries);
  std::iota(queries.begin(), queries.end(), 0);
  std::vector<int> positions(kQueries);
  std::ranges::transform(queries, positions.begin(),
                         [](int query) { return QueryTerms<kQueries>::position(query); });
  std::ranges::sort(positions);
  EXPECT_EQ(positions, queries);
}

TEST(QueryTerms, PositionIsAPermutation) {
  check_positions<16>();
  check_positions<48>();
  check_positions<64>();
  check_positions<128>();
}

TEST(QueryTerms, AThreadFindsItsFourColumnsOfABlockInOneAlignedLoad) {
  for (int block = 0; block < 128; block += 16) {
    for (int lane = 0; lane < 4; ++lane) {
      int expected = block + 4 * lane;
      for (const int column : {0, 1, 8, 9})
        EXPECT_EQ(QueryTerms<128>::position(block + 2 * lane + column), expected++);
    }
  }
}

TEST(BackwardWorkspace, HasOneRecordForEachHeadOfEachQueryTile) {
  constexpr int kQueries = 64;
  const std::vector<int> boundaries{5, 70, 70, 71, 199, 330};
  const Attention attention{
      .sequences = {.batch_size = 5, .queries = {.boundaries = {boundaries.data()}, .rows = 330}},
      .query_heads = 3};
  std::set<int> records;
  for (int batch = 0; batch < attention.sequences.batch_size; ++batch) {
    const rules::Sequence sequence = attention.sequences[batch];
    for (int head = 0; head < attention.query_heads; ++head) {
      int of_tile = -1;
      for (int query = 0; query < sequence.queries.length; ++query) {
        const int record = BackwardWorkspace::record<kQueries>(attention, sequence, head, query);
        if (query % kQueries == 0) {
          ASSERT_TRUE(records.insert(record).second) << "record " << record << " serves two tiles";
          of_tile = record;
        }
        ASSERT_EQ(record, of_tile);
      }
    }
  }
  EXPECT_GE(*records.begin(), 0);
  EXPECT_LT(*records.rbegin(),
            TileNumbers{kQueries}.count(attention.sequences.queries, 5) * attention.query_heads);
}

TEST(GradQSums, TwoBlocksCoverTheTile) {
  const auto corner = [](int queries, int block) {
    return std::pair(GradQSums::first_row(queries, block), GradQSums::first_column(queries, block));
  };
  EXPECT_EQ(corner(64, 0), std::pair(0, 0));
  EXPECT_EQ(corner(64, 1), std::pair(0, 64));
  EXPECT_EQ(corner(128, 0), std::pair(0, 0));
  EXPECT_EQ(corner(128, 1), std::pair(64, 0));
}

TEST(BiasSums, CoordinatesShareAPlaneByTheirRemainders) {
  constexpr int kPlane = 5 * 7;
  std::vector<float> memory(std::size_t{2} * 3 * 4 * kPlane);
  const BiasSums sums{memory.data(), {.outer = 2, .inner = 3, .heads = 4, .queries = 5, .keys = 7}, 2};
  const float* plane = memory.data();
  for (int outer = 0; outer < 2; ++outer) {
    for (int inner = 0; inner < 3; ++inner) {
      for (int head = 0; head < 8; head += 2, plane += kPlane) {
        EXPECT_EQ(sums.head<float>({.outer = outer, .inner = inner}, head), plane);
        EXPECT_EQ(sums.head<float>({.outer = outer, .inner = inner}, head + 1), plane);
        EXPECT_EQ(sums.head<float>({.outer = outer + 2, .inner = inner + 6}, head + 8), plane);
      }
    }
  }
}

}  // namespace
}  // namespace foveal
