#include "rules/ranges.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace foveal::rules {
namespace {

using enum Operation;

constexpr std::array kOnIntegers{neg,       abs,        bit_not,     to_int32, add, sub,     mul,
                                 floor_div, remainder,  pow,         min,      max, bit_and, bit_or,
                                 bit_xor,   shift_left, shift_right, eq,       ne,  lt,      le};

class Draws {
 public:
  /// Of any size, but mostly small.
  i64 number() {
    constexpr std::array kBits{1, 2, 3, 3, 6, 6, 16, 31, 32, 62, 64};
    return static_cast<i64>(random_()) >> (64 - kBits.at(random_() % kBits.size()));
  }

  /// A range, and a number in it.
  std::pair<Range, i64> operand() {
    std::array sorted{number(), number(), number()};
    std::ranges::sort(sorted);
    const i64 inside = sorted.at(random_() % 3);
    return {random_() % 4 == 0 ? Range::only(inside) : Range{sorted[0], sorted[2]}, inside};
  }

 private:
  std::mt19937_64 random_{1};  // NOLINT(*-random-generator-seed, cert-*): the test must repeat.
};

TEST(Ranges, HoldEveryResult) {
  Draws draws;
  for (const Operation operation : kOnIntegers) {
    int bounded = 0;
    for (int round = 0; round < 20'000; ++round) {
      const auto [of_a, a] = draws.operand();
      const auto [of_b, b] = operation < add ? std::pair(Range::only(0), i64{0}) : draws.operand();
      const Range range = range_of(operation, of_a, of_b);
      ASSERT_TRUE(Range::only(Integers<i64>::apply(operation, a, b)).within(range.low, range.high))
          << static_cast<int>(operation) << " of " << a << " and " << b;
      bounded += range.fits(31) ? 1 : 0;
    }
    EXPECT_GT(bounded, 100) << static_cast<int>(operation);
  }
}

TEST(Integers, ThirtyTwoBitsAgreeWhereTheResultFits) {
  Draws draws;
  for (const Operation operation : kOnIntegers) {
    for (int round = 0; round < 20'000; ++round) {
      const auto a = static_cast<int>(draws.number());
      const auto b = static_cast<int>(draws.number());
      const i64 wide = Integers<i64>::apply(operation, a, b);
      if (!Range::only(wide).fits(31)) continue;
      ASSERT_EQ(Integers<int>::apply(operation, a, b), wide)
          << static_cast<int>(operation) << " of " << a << " and " << b;
    }
  }
}

TEST(Integers, DivideAsPythonDoes) {
  EXPECT_EQ(Integers<int>::apply(floor_div, -7, 2), -4);
  EXPECT_EQ(Integers<int>::apply(remainder, -7, 2), 1);
  EXPECT_EQ(Integers<int>::apply(remainder, 7, -2), -1);
  EXPECT_EQ(Integers<i64>::apply(floor_div, Range{}.low, -1), Range{}.low);
  EXPECT_EQ(Integers<int>::apply(floor_div, 7, 0), 0);
}

}  // namespace
}  // namespace foveal::rules
