#include "rules/mask.h"

#include <gtest/gtest.h>

#include <array>

namespace foveal::rules {
namespace {

constexpr int kLength = 4;

/// The dense mask hides key 1 from head 1. The column mask hides key 2 from queries 1 and 2.
class TwoMasks : public testing::Test {
 protected:
  [[nodiscard]] bool hides(Features kinds, int head, int query, int key) const {
    return Mask(terms_, origin_, sequence_, head, 2).hides(kinds, query, key);
  }

 private:
  std::array<unsigned char, 8> flags_{1, 1, 1, 1, 1, 0, 1, 1};
  std::array<int, 16> hidden_{0, 0, 0, 0, 0, 0, 0, 0, 1, 3, 0, 0, 0, 0, 0, 0};
  MaskTerms terms_{.columns = {.heads = 1,
                               .batches = 1,
                               .keys = kLength,
                               .values = {hidden_.data()},
                               .key_stride = 4,
                               .bound_stride = 1},
                   .dense = {.flags = flags_.data(), .strides = {.head = kLength, .key = 1}}};
  Origin origin_{};
  Sequence sequence_{.queries = {0, kLength}, .keys = {0, kLength}};
};

TEST_F(TwoMasks, OnlyTheKindsAskedForHide) {
  for (int pair = 0; pair < 2 * kLength * kLength; ++pair) {
    const int head = pair / kLength / kLength;
    const int query = pair / kLength % kLength;
    const int key = pair % kLength;
    const bool by_dense = head == 1 && key == 1;
    const bool by_columns = key == 2 && (query == 1 || query == 2);
    EXPECT_FALSE(hides(Features::none, head, query, key)) << pair;
    EXPECT_EQ(hides(Features::dense_mask, head, query, key), by_dense) << pair;
    EXPECT_EQ(hides(Features::column_mask, head, query, key), by_columns) << pair;
    EXPECT_EQ(hides(Features::dense_mask | Features::column_mask, head, query, key), by_dense || by_columns)
        << pair;
  }
}

}  // namespace
}  // namespace foveal::rules
