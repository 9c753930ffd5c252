#include "rules/residual.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

namespace foveal::rules {
namespace {

/// To nearest, as a float's bits. A carry into the exponent is right too.
u32 rounded_to(int fraction_bits, u32 exact) {
  const u32 spacing = 1U << (23 - fraction_bits);
  return (exact + spacing / 2) & ~(spacing - 1);
}

template <int kFractionBits>
void check_restoring() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 100'000; ++trial) {
    const float value = std::ldexp(normal(random), trial % 20 - 10);
    const auto exact = std::bit_cast<u32>(value);
    const u32 rounded = rounded_to(kFractionBits, exact);
    using Rule = Residual<kFractionBits>;
    const auto restored = std::bit_cast<float>(Rule::restore(rounded, Rule::of(exact, rounded)));
    ASSERT_LE(std::abs(restored - value), std::ldexp(std::abs(value), -kFractionBits - 8)) << value;
  }
}

TEST(Residual, GivesEightMoreBits) {
  check_restoring<7>();
  check_restoring<10>();
}

template <int kFractionBits>
void check_without_gain() {
  using Rule = Residual<kFractionBits>;
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 100'000; ++trial) {
    const DropoutTerms dropout{.threshold = 1 + trial % (DropoutTerms::kLevels - 1)};
    const auto value = std::bit_cast<float>(rounded_to(kFractionBits, std::bit_cast<u32>(normal(random))));
    const auto exact = std::bit_cast<u32>(value * dropout.gain());
    const u32 rounded = rounded_to(kFractionBits, exact);
    const auto restored = std::bit_cast<float>(Rule::restore(rounded, Rule::of(exact, rounded)));
    ASSERT_EQ(Rule::without_gain(restored, dropout), value) << value << ", " << dropout.threshold;
  }
  EXPECT_EQ(Rule::without_gain(2.0005F, {.threshold = DropoutTerms::kLevels / 2}), 1.00025F);
  EXPECT_TRUE(std::isnan(Rule::without_gain(std::bit_cast<float>(0x7fffffffU), {.threshold = 1})));
}

TEST(Residual, RestoresOneValueTimesDropoutsGain) {
  check_without_gain<7>();
  check_without_gain<10>();
}

/// fp16 rounds more coarsely below its normal range.
TEST(Residual, StaysInAByteWhereRoundingTookMore) {
  const auto bits = [](float value) { return std::bit_cast<u32>(value); };
  EXPECT_EQ(Float16Residual::of(bits(1.4F), bits(1)), 127);
  EXPECT_EQ(Float16Residual::of(bits(0.6F), bits(1)), -128);
}

}  // namespace
}  // namespace foveal::rules
