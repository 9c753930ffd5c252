#include <gtest/gtest.h>

#include <random>

#include "kernels/ops/softmax/params.h"

namespace foveal::softmax {
namespace {

constexpr auto kLargest = static_cast<u32>(Divisor::kNarrowLimit - 1);

void expect_exact(u32 value) {
  const Divisor divisor = Divisor::of(value);
  const u32 last_multiple = kLargest / value * value;
  for (const u32 dividend : {0U, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
    EXPECT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
  }
}

TEST(Divisor, IsExactBelowItsLimit) {
  for (u32 value = 1; value < 5000; ++value) expect_exact(value);
  std::mt19937 random(0);
  for (int draw = 0; draw < 5000; ++draw) expect_exact(random() % (kLargest >> (draw % 20)) + 1);
  expect_exact(kLargest);
}

TEST(Divisor, DividesWideNumbersByAnySize) {
  EXPECT_EQ(Divisor::of(3).quotient((u64{3} << 40) + 2), u64{1} << 40);
  EXPECT_EQ(Divisor::of(u64{5} << 32).quotient((u64{15} << 32) - 1), 2U);
}

}  // namespace
}  // namespace foveal::softmax
