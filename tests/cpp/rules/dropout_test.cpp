#include "rules/dropout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <set>
#include <vector>

#include "rules/philox.h"

namespace foveal::rules {
namespace {

using Words = std::array<u32, 4>;
using Bits = std::vector<bool>;

constexpr int kLevels = DropoutTerms::kLevels;
constexpr int kSide = 256;

struct Stream {
  int threshold = kLevels / 2;
  std::int64_t seed = 1234;
  std::int64_t offset = 0;
  int batch = 0;
  int head = 0;
  Origin origin{};

  [[nodiscard]] Dropout rule() const {
    const std::array state{seed, offset};
    return {{.threshold = threshold, .state = {.data = state.data(), .is_int64 = true}},
            origin,
            {.batch = batch},
            head};
  }

  /// A square of keep bits, row by row.
  [[nodiscard]] Bits bits(int first_query = 0, int first_key = 0) const {
    const Dropout dropout = rule();
    Bits kept;
    for (int query = 0; query < kSide; ++query) {
      for (int key = 0; key < kSide; ++key)
        kept.push_back(dropout.keeps(first_query + query, first_key + key));
    }
    return kept;
  }
};

/// Whether the share of ones is within five standard deviations of `chance`.
testing::AssertionResult has_rate(const Bits& bits, double chance) {
  const auto count = static_cast<double>(bits.size());
  const double rate = static_cast<double>(std::count(bits.begin(), bits.end(), true)) / count;
  if (std::abs(rate - chance) <= 5 * std::sqrt(chance * (1 - chance) / count))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the rate is " << rate << ", not " << chance;
}

/// For bits that are each kept half of the time.
testing::AssertionResult are_independent(const Bits& first, const Bits& second) {
  Bits agree;
  for (std::size_t at = 0; at < first.size(); ++at) agree.push_back(first[at] == second[at]);
  return has_rate(agree, 0.5);
}

/// The 16-bit number of one position, for sequence 0 and head 0. Its upper byte is put together digit by
/// digit, and its lower byte is shared with the rest of its word.
int number_at(const Stream& stream, u32 query, u32 key) {
  const auto offset = static_cast<u64>(stream.offset);
  const auto word = [&](u32 digit) {
    return Philox({query / 16 * 8 + query % 8, key / 16 * 2 + digit / 4, static_cast<u32>(offset),
                   static_cast<u32>(offset >> 32)},
                  static_cast<u64>(stream.seed))
        .words[digit % 4];
  };
  const int bit = Dropout::bit_of(static_cast<int>(query), static_cast<int>(key));
  u32 number = word(0) * 0x9e3779b9U >> 24;
  for (u32 digit = 0; digit < 8; ++digit) number |= (word(digit) >> bit & 1) << (8 + digit);
  return static_cast<int>(number);
}

TEST(Philox, GivesThePublishedAnswers) {
  EXPECT_EQ(std::to_array(Philox({0, 0, 0, 0}, 0).words),
            (Words{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(std::to_array(Philox({~0U, ~0U, ~0U, ~0U}, ~0ULL).words),
            (Words{0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662}));
  // The digits of pi.
  EXPECT_EQ(std::to_array(Philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822).words),
            (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

TEST(Dropout, AWordCoversTwoQueriesAndSixteenKeys) {
  const Dropout dropout = Stream{}.rule();
  std::set<int> bits;
  for (const int query : {35, 43}) {
    for (int key = 48; key < 64; ++key) {
      EXPECT_EQ(dropout.word(query, key), dropout.word(35, 48));
      bits.insert(Dropout::bit_of(query, key));
    }
  }
  EXPECT_EQ(bits.size(), 32U);
  EXPECT_EQ(*bits.begin(), 0);
  EXPECT_EQ(*bits.rbegin(), 31);
}

TEST(Dropout, SlicedComparisonEqualsTheScalarOne) {
  for (const int threshold :
       {0, 1, 255, 256, 257, 6554, 6656, 0x5555, 0x8000, 0xaaaa, 0xff00, 0xffff, kLevels}) {
    const Stream stream{.threshold = threshold, .seed = -77, .offset = (5LL << 32) + 9};
    const Dropout dropout = stream.rule();
    for (int query = 0; query < 40; ++query) {
      for (int key = 0; key < 40; ++key) {
        ASSERT_EQ(dropout.keeps(query, key), number_at(stream, query, key) >= threshold)
            << "threshold " << threshold << " at " << query << ", " << key;
      }
    }
  }
}

TEST(Dropout, KeepsANumberEqualToTheThresholdAndDropsOneBelow) {
  for (int at = 0; at < 1024; ++at) {
    const int query = at / 32;
    const int key = at % 32;
    const int number = number_at({}, query, key);
    ASSERT_TRUE(Stream{.threshold = number}.rule().keeps(query, key)) << at;
    ASSERT_FALSE(Stream{.threshold = number + 1}.rule().keeps(query, key)) << at;
  }
}

TEST(Dropout, KeepsAtTheRateThatItsGainUndoes) {
  for (const double probability : {0.003, 0.1, 0.17, 0.5, 0.9, 0.997}) {
    const DropoutTerms terms{.threshold = DropoutTerms::threshold_for(probability)};
    EXPECT_TRUE(has_rate(Stream{.threshold = terms.threshold}.bits(), 1 / terms.gain())) << probability;
  }
  EXPECT_EQ(DropoutTerms{.threshold = kLevels}.gain(), 0);
}

/// Only ties tell these thresholds from 25 * 256, and a tie needs a certain lowest digit in the hashed word.
TEST(Dropout, TiesAreDroppedInProportionAtEveryBitOfAWord) {
  constexpr int kWords = 1 << 20;
  const Dropout without_ties = Stream{.threshold = 25 * 256}.rule();
  const Dropout all_ties = Stream{.threshold = 26 * 256}.rule();
  for (const int lower_byte : {10, 154, 250}) {
    const Dropout dropout = Stream{.threshold = 25 * 256 + lower_byte}.rule();
    std::array<Bits, 32> dropped;
    for (int key = 0; key < 16 * kWords; key += 16) {
      const u32 word = dropout.word(0, key);
      for (u32 ties = without_ties.word(0, key) & ~all_ties.word(0, key); ties != 0; ties &= ties - 1)
        dropped.at(std::countr_zero(ties)).push_back((word >> std::countr_zero(ties) & 1) == 0);
    }
    for (const Bits& bits : dropped) EXPECT_TRUE(has_rate(bits, lower_byte / 256.0)) << lower_byte;
  }
}

TEST(Dropout, HeadsBatchesOffsetsAndSeedsAreIndependent) {
  const std::vector<Stream> streams{{},
                                    {.head = 1},
                                    {.head = 2},
                                    {.batch = 1},
                                    {.batch = 1, .head = 1},
                                    {.offset = 1},
                                    {.offset = 1, .head = 1},
                                    {.offset = 4},
                                    {.offset = 1LL << 32},
                                    {.seed = 1235},
                                    {.seed = 1234 + (1LL << 32)}};
  std::vector<Bits> earlier;
  for (const Stream& stream : streams) {
    const Bits bits = stream.bits();
    for (const Bits& other : earlier)
      EXPECT_TRUE(are_independent(bits, other)) << "stream " << earlier.size();
    earlier.push_back(bits);
  }
}

TEST(Dropout, PositionsAreIndependent) {
  const Stream stream;
  const Bits bits = stream.bits();
  for (const int shift : {1, 2, 4, 8, 16, 32, 1 << 16, 1 << 28}) {
    EXPECT_TRUE(are_independent(bits, stream.bits(shift, 0))) << shift;
    EXPECT_TRUE(are_independent(bits, stream.bits(0, shift))) << shift;
  }
}

TEST(Dropout, AShardDrawsItsPartOfTheWhole) {
  const Stream shard{.batch = 1, .head = 2, .origin = {.batch = 3, .head = 5, .query = 48, .key = 16}};
  EXPECT_EQ(shard.bits(), (Stream{.batch = 4, .head = 7}.bits(48, 16)));
}

TEST(DropoutThreshold, OnlyZeroAndOneRoundToTheEnds) {
  EXPECT_EQ(DropoutTerms::threshold_for(0), 0);
  EXPECT_EQ(DropoutTerms::threshold_for(1e-30), 1);
  EXPECT_EQ(DropoutTerms::threshold_for(1 - 1e-12), kLevels - 1);
  EXPECT_EQ(DropoutTerms::threshold_for(1), kLevels);
}

TEST(DropoutThreshold, IsTheNearestLevel) {
  constexpr int kSteps = 100'003;
  for (int step = 1; step < kSteps; ++step) {
    const double probability = static_cast<double>(step) / kSteps;
    ASSERT_LE(std::abs(DropoutTerms::threshold_for(probability) - probability * kLevels), 0.5) << probability;
  }
}

}  // namespace
}  // namespace foveal::rules
