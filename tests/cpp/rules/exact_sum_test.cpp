#include "rules/exact_sum.h"

#include <gtest/gtest.h>

#include <cmath>
#include <initializer_list>
#include <limits>

namespace foveal::rules {
namespace {

using Limits = std::numeric_limits<float>;

float sum_of(std::initializer_list<float> terms) {
  ExactSum sum;
  for (const float term : terms)
    ExactSum::split(term, [&](int limb, i64 amount) { sum.limbs[limb] += amount; });
  return sum.value();
}

TEST(ExactSum, KeepsASmallTermBesideAnyThatCancel) {
  for (int exponent = Limits::min_exponent - Limits::digits; exponent < Limits::max_exponent; ++exponent) {
    const float term = std::ldexp(-1.7F, exponent);
    EXPECT_EQ(sum_of({Limits::max(), term, -Limits::max()}), term) << exponent;
    EXPECT_EQ(sum_of({term, 0.3F, -term}), 0.3F) << exponent;
  }
}

TEST(ExactSum, IsNanAfterATermThatIsNotFinite) {
  EXPECT_TRUE(std::isnan(sum_of({1, Limits::infinity()})));
  EXPECT_TRUE(std::isnan(sum_of({Limits::quiet_NaN(), 1})));
}

}  // namespace
}  // namespace foveal::rules
