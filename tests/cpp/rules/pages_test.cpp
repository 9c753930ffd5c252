#include "rules/pages.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <utility>

namespace foveal::rules {
namespace {

using Limits = std::numeric_limits<std::int64_t>;

std::pair<int, int> page_and_row(PagedRow place) { return {place.page, place.row}; }

TEST(PageTable, IsGivenOnlyWithAPageSize) {
  EXPECT_FALSE(PageTable{}.given());
  EXPECT_TRUE(PageTable{.page_size = 1}.given());
}

TEST(PageTable, LaysASequencesPagesEndToEnd) {
  const std::array<std::int32_t, 6> entries{4, 0, 2, 5, 1, 3};
  for (const int page_size : {1, 3, 16}) {
    const PageTable table{.page_size = page_size,
                          .pool_pages = 6,
                          .entries = {.data = entries.data()},
                          .batch_stride = 3,
                          .entry_stride = 1};
    for (int batch = 0; batch < 2; ++batch) {
      int key = 0;
      for (int entry = 0; entry < 3; ++entry) {
        for (int row = 0; row < page_size; ++row) {
          EXPECT_EQ(page_and_row(table.locate(batch, key++)), std::pair(entries.at(3 * batch + entry), row));
        }
      }
    }
  }
}

TEST(PageTable, FollowsAnyStrides) {
  const std::array<std::int64_t, 6> entries{4, 0, 2, 5, 1, 3};
  const auto page = [&](int first, i64 batch_stride, i64 entry_stride) {
    const PageTable table{.page_size = 8,
                          .pool_pages = 6,
                          .entries = {.data = &entries.at(first), .is_int64 = true},
                          .batch_stride = batch_stride,
                          .entry_stride = entry_stride};
    return table.locate(1, 15).page;
  };
  EXPECT_EQ(page(0, 1, 2), 5);
  EXPECT_EQ(page(0, 0, 1), 0);
  EXPECT_EQ(page(2, 3, -1), 1);
}

TEST(PageTable, APageOutsideThePoolDoesNotExist) {
  const auto exists = [](std::int64_t entry, int pool_pages) {
    const PageTable table{
        .page_size = 4, .pool_pages = pool_pages, .entries = {.data = &entry, .is_int64 = true}};
    return table.locate(0, 2).exists();
  };
  EXPECT_TRUE(exists(0, 6));
  EXPECT_TRUE(exists(5, 6));
  EXPECT_FALSE(exists(0, 0));
  // The low halves of the last three name pages of the pool.
  for (const std::int64_t entry :
       std::array<std::int64_t, 6>{6, -1, Limits::max(), Limits::min(), (1LL << 32) + 1, 1 - (1LL << 32)}) {
    EXPECT_FALSE(exists(entry, 6)) << entry;
  }
}

TEST(PagedRow, ReachesBeyond32Bits) {
  const Strides heads_first{.outer = 1 << 14, .row = 128, .head = 1 << 11};
  EXPECT_EQ((PagedRow{.page = 1 << 20, .row = 5}.offset(heads_first, 3)), (1LL << 34) + 6144 + 640);
}

}  // namespace
}  // namespace foveal::rules
