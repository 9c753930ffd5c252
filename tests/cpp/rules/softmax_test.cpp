#include "rules/softmax.h"

#include <gtest/gtest.h>

namespace foveal::rules {
namespace {

TEST(SoftmaxRules, OnlyMegatronSinglesOutTheByteOne) {
  for (u32 byte = 0; byte < 256; ++byte) {
    EXPECT_EQ(hides(Hiding::exact, byte), byte != 0);
    EXPECT_EQ(hides(Hiding::megatron, byte), byte == 1);
    EXPECT_EQ(hides(Hiding::megatron_generic, byte), byte == 1);
  }
}

TEST(SoftmaxRules, EachWayOfHidingBlanksItsOwnRows) {
  for (const float largest : {0.F, -9999.8F, -9999.95F, -10000.F, -10001.F, -1e30F}) {
    EXPECT_FALSE(blanks_row(Hiding::exact, largest));
    EXPECT_EQ(blanks_row(Hiding::megatron, largest), largest == -10000);
    EXPECT_EQ(blanks_row(Hiding::megatron_generic, largest), largest <= -9999.95F);
  }
}

TEST(SoftmaxRules, CausalKeysCountThoseUpToTheBottomRightDiagonal) {
  for (int queries = 1; queries < 8; ++queries) {
    for (int keys = 1; keys < 8; ++keys) {
      for (int query = 0; query < queries; ++query) {
        int seen = 0;
        for (int key = 0; key < keys; ++key) seen += keys - key >= queries - query ? 1 : 0;
        EXPECT_EQ(causal_keys(query, keys - queries), seen);
      }
    }
  }
}

TEST(SoftmaxRules, CausalKeysAllowMoreQueriesThanAnIntHolds) {
  constexpr i64 kQueries = i64{1} << 33;
  EXPECT_EQ(causal_keys(5, 3 - kQueries), 0);
  EXPECT_EQ(causal_keys(kQueries - 1, 3 - kQueries), 3);
}

}  // namespace
}  // namespace foveal::rules
