#include "rules/sequences.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <random>
#include <utility>
#include <vector>

namespace foveal::rules {
namespace {

using Indices = std::vector<std::int64_t>;
using Limits = std::numeric_limits<std::int64_t>;

IndexArray view(const Indices& indices) { return {.data = indices.data(), .is_int64 = true}; }

std::pair<int, int> start_and_length(Span span) { return {span.start, span.length}; }

/// How many times each row belongs to a sequence or its padding.
std::vector<int> count_owners(const Layout& layout, Interval batches, int batch_size) {
  std::vector<int> owners(layout.rows);
  for (int batch = batches.begin; batch < batches.end; ++batch) {
    const Span span = layout.span(batch);
    for (const Interval part :
         {layout.padding_before(batch), {span.start, span.end()}, layout.padding_after(batch, batch_size)}) {
      for (int row = part.begin; row < part.end; ++row) ++owners.at(row);
    }
  }
  return owners;
}

TEST(IndexArray, ReadsBothWidthsWithAnyStride) {
  const std::array<std::int32_t, 4> narrow{5, -6, 7, 8};
  EXPECT_EQ((IndexArray{.data = narrow.data()}[1]), -6);
  EXPECT_EQ((IndexArray{.data = narrow.data(), .stride = 0}[3]), 5);
  EXPECT_EQ((IndexArray{.data = &narrow[3], .stride = -2}[1]), -6);
  const Indices wide{1, 2, Limits::min()};
  EXPECT_EQ((IndexArray{.data = wide.data(), .stride = 2, .is_int64 = true}[1]), Limits::min());
}

TEST(Layout, LongestCutsASequenceAndLeavesTheRestAsPadding) {
  const Indices boundaries{0, 7, 10, 20};
  const Indices lengths{5, 3, 9};
  for (const IndexArray& given_lengths : {IndexArray{}, view(lengths)}) {
    const Layout layout{.boundaries = view(boundaries), .lengths = given_lengths, .rows = 20, .longest = 4};
    EXPECT_EQ(start_and_length(layout.span(0)), std::pair(0, 4));
    EXPECT_EQ(start_and_length(layout.span(1)), std::pair(7, 3));
    EXPECT_EQ(start_and_length(layout.span(2)), std::pair(10, 4));
    EXPECT_EQ(count_owners(layout, {0, 3}, 3), std::vector(20, 1));
  }
}

TEST(Layout, StartsAddToBoundariesAndLengthsReplaceTheEnd) {
  const Indices boundaries{2, 8, 15};
  const Indices starts{1, 3};
  const Indices lengths{4, 6};
  const auto second = [](Layout layout) {
    layout.rows = 20;
    return start_and_length(layout.span(1));
  };
  EXPECT_EQ(second({}), std::pair(0, 20));
  EXPECT_EQ(second({.starts = view(starts)}), std::pair(3, 17));
  EXPECT_EQ(second({.lengths = view(lengths)}), std::pair(0, 6));
  EXPECT_EQ(second({.starts = view(starts), .lengths = view(lengths)}), std::pair(3, 6));
  EXPECT_EQ(second({.boundaries = view(boundaries)}), std::pair(8, 7));
  EXPECT_EQ(second({.boundaries = view(boundaries), .starts = view(starts)}), std::pair(11, 4));
  EXPECT_EQ(second({.boundaries = view(boundaries), .lengths = view(lengths)}), std::pair(8, 6));
  EXPECT_EQ(second({view(boundaries), view(starts), view(lengths)}), std::pair(11, 6));
}

TEST(Layout, GarbageIndicesStayInsideTheTensor) {
  const Indices garbage{Limits::min(), -(1LL << 32), -1, 0, 3, 10, 11, 1LL << 31, 1LL << 32, Limits::max()};
  std::mt19937 random(1);
  const auto draw = [&] { return garbage[random() % garbage.size()]; };
  const auto maybe = [&](const Indices& indices) { return random() % 3 == 0 ? IndexArray{} : view(indices); };
  for (int trial = 0; trial < 20000; ++trial) {
    const Indices boundaries{draw(), draw(), draw()};
    const Indices starts{draw(), draw()};
    const Indices lengths{draw(), draw()};
    const int rows = std::array{0, 10, kMaxRows}[trial % 3];
    const Layout layout{maybe(boundaries), maybe(starts), maybe(lengths), rows};
    for (int batch = 0; batch < 2; ++batch) {
      const Span span = layout.span(batch);
      ASSERT_GE(span.length, 0) << "trial " << trial;
      for (const Interval part :
           {layout.padding_before(batch), {span.start, span.end()}, layout.padding_after(batch, 2)}) {
        ASSERT_GE(part.begin, 0) << "trial " << trial;
        ASSERT_LE(part.end, rows) << "trial " << trial;
      }
    }
  }
}

TEST(Layout, SequencesAndPaddingCoverEveryRowOnce) {
  std::mt19937 random(2);
  const auto up_to = [&](std::int64_t most) { return static_cast<std::int64_t>(random() % (most + 1)); };
  const auto maybe = [&](const Indices& indices) { return random() % 2 == 0 ? IndexArray{} : view(indices); };
  for (int trial = 0; trial < 2000; ++trial) {
    const int batch_size = 1 + trial % 4;
    Indices boundaries{up_to(2)};
    Indices starts;
    Indices lengths;
    for (int batch = 0; batch < batch_size; ++batch) {
      starts.push_back(up_to(2));
      lengths.push_back(up_to(3));
      boundaries.push_back(boundaries.back() + starts.back() + lengths.back() + up_to(2));
    }
    Layout layout{view(boundaries), maybe(starts), maybe(lengths),
                  static_cast<int>(boundaries.back() + up_to(2))};
    const std::vector<int> once(layout.rows, 1);
    ASSERT_EQ(count_owners(layout, {0, batch_size}, batch_size), once) << "packed, trial " << trial;
    layout.boundaries = {};
    for (int batch = 0; batch < batch_size; ++batch) {
      ASSERT_EQ(count_owners(layout, {batch, batch + 1}, batch_size), once) << "padded, trial " << trial;
    }
  }
}

TEST(Layout, IsOutOfRangeWhereASpanIsClamped) {
  const auto faults = [](const Indices& boundaries, const Indices& starts, const Indices& lengths) {
    const auto given = [](const Indices& indices) { return indices.empty() ? IndexArray{} : view(indices); };
    const Layout layout{given(boundaries), given(starts), given(lengths), 10};
    return std::pair(layout.is_out_of_range(0, 2), layout.is_out_of_range(1, 2));
  };
  EXPECT_EQ(faults({}, {}, {}), std::pair(false, false));
  EXPECT_EQ(faults({}, {}, {10, 11}), std::pair(false, true));
  EXPECT_EQ(faults({}, {}, {-1, 0}), std::pair(true, false));
  EXPECT_EQ(faults({}, {}, {(1LL << 32) + 3, Limits::min()}), std::pair(true, true));
  EXPECT_EQ(faults({}, {10, 11}, {}), std::pair(false, true));
  EXPECT_EQ(faults({}, {4, 4}, {6, 7}), std::pair(false, true));
  EXPECT_EQ(faults({0, 4, 10}, {}, {}), std::pair(false, false));
  EXPECT_EQ(faults({0, 4, 11}, {}, {}), std::pair(false, true));
  EXPECT_EQ(faults({-1, 4, 10}, {}, {}), std::pair(true, false));
  EXPECT_EQ(faults({0, 4, 3}, {}, {}), std::pair(false, true));
  EXPECT_EQ(faults({0, 4, 10}, {5, 6}, {}), std::pair(true, false));
  EXPECT_EQ(faults({0, 4, 11}, {}, {4, 6}), std::pair(false, true));
}

TEST(Layout, OnlyPackedSequencesCanOverlap) {
  const Indices boundaries{0, 4, 7, 1, 10};
  const Indices lengths{4, 4, 2, 1};
  const Layout packed{.boundaries = view(boundaries), .lengths = view(lengths), .rows = 10};
  EXPECT_FALSE(packed.overlaps_previous(0));
  EXPECT_FALSE(packed.overlaps_previous(1));
  EXPECT_TRUE(packed.overlaps_previous(2));
  EXPECT_TRUE(packed.overlaps_previous(3));
  EXPECT_FALSE((Layout{.lengths = view(lengths), .rows = 10}.overlaps_previous(2)));
}

TEST(Sequences, BottomRightGoesByTheLengthsInUse) {
  const Indices query_lengths{2, 7};
  const Indices key_starts{1, 6};
  const Sequences sequences{.batch_size = 2,
                            .queries = {.lengths = view(query_lengths), .rows = 8},
                            .keys = {.starts = view(key_starts), .rows = 10}};
  EXPECT_EQ(sequences[0].diagonal, 9 - 2);
  EXPECT_EQ(sequences[1].diagonal, 4 - 7);
}

TEST(Sequences, AnOriginTurnsAGlobalDiagonalIntoALocalOne) {
  const Sequences shard{
      .batch_size = 1, .bottom_right = false, .diagonal = 3, .origin = {.query = 100, .key = 40}};
  // Global query 100 lines up with global key 103, which is local key 63.
  EXPECT_EQ(shard[0].diagonal, 63);
}

TEST(Sequences, ExtremeDiagonalsAreClamped) {
  const Indices diagonals{Limits::min(), -5, Limits::max()};
  const Sequences sequences{.batch_size = 3, .bottom_right = false, .diagonals = view(diagonals)};
  EXPECT_EQ(sequences[0].diagonal, -kMaxDiagonal);
  EXPECT_EQ(sequences[1].diagonal, -5);
  EXPECT_EQ(sequences[2].diagonal, kMaxDiagonal);
}

TEST(Strides, AddressBothBatchAxesPast32Bits) {
  const Sequence sequence = Sequences{.batch_size = 12, .inner_size = 4}[11];
  const Strides strides{.outer = 1LL << 40, .inner = 1LL << 31, .row = 1 << 20, .head = -64};
  EXPECT_EQ(strides.offset(sequence, 5, 1 << 14), (2LL << 40) + (3LL << 31) + (1LL << 34) - 320);
}

}  // namespace
}  // namespace foveal::rules
