#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "foveal/foveal.h"
#include "refusal.h"

namespace foveal::core {
namespace {

using testing::ElementsAre;
using testing::FloatEq;

constexpr float kEmpty = -std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// Three packed rows of one channel, which have keys in both parts, in the first alone, and in neither.
class Merge : public testing::Test {
 protected:
  using Rows = std::array<float, 3>;

  static MergePart part(const Rows& out, const Rows& lse) {
    return {.out = TensorView::contiguous(out.data(), DType::float32, {3, 1, 1}),
            .lse = TensorView::contiguous(lse.data(), DType::float32, {1, 3})};
  }

  void run() { merge(parts_, result_, MutableTensorView::contiguous(lse_.data(), DType::float32, {1, 3})); }

  std::array<Rows, 2> outs_{Rows{4, 2, kNan}, Rows{8, kNan, 9}};
  std::array<Rows, 2> lses_{Rows{0, -7, kEmpty}, Rows{std::log(3.0F), kEmpty, kEmpty}};
  std::vector<MergePart> parts_{part(outs_[0], lses_[0]), part(outs_[1], lses_[1])};
  Rows out_{kNan, kNan, kNan};
  Rows lse_{kNan, kNan, kNan};
  MutableTensorView result_ = MutableTensorView::contiguous(out_.data(), DType::float32, {3, 1, 1});
};

TEST_F(Merge, WeighsPartsByTheirLses) {
  run();
  EXPECT_THAT(out_, ElementsAre(FloatEq(7), 2, 0));
  EXPECT_THAT(lse_, ElementsAre(FloatEq(std::log(4.0F)), -7, kEmpty));
}

TEST_F(Merge, RefusesRowsTooManyToCount) {
  constexpr std::int64_t kSize = 1 << 29;
  TensorView& first = parts_[0].out;
  first.rank = 4;
  first.shape = {kSize, kSize, kSize, 1};
  first.strides = {};
  EXPECT_TRUE(refuses([&] { run(); }, "may have at most 2^60 elements"));
}

TEST_F(Merge, RoundsToTheDtypeOfTheResult) {
  std::array<std::uint16_t, 3> bits{};
  result_ = MutableTensorView::contiguous(bits.data(), DType::bfloat16, {3, 1, 1});
  run();
  EXPECT_THAT(bits, ElementsAre(0x40E0, 0x4000, 0));
}

TEST_F(Merge, TakesFromOnePartToTheMost) {
  parts_.assign(kMaxMergeParts, part(outs_[0], lses_[0]));
  run();
  EXPECT_THAT(out_, ElementsAre(4, 2, 0));
  parts_.push_back(parts_[0]);
  EXPECT_TRUE(refuses([&] { run(); }, "parts has 17 entries"));
  parts_.clear();
  EXPECT_TRUE(refuses([&] { run(); }, "parts has 0 entries"));
}

TEST_F(Merge, DoesNotWorkInPlace) {
  result_.data = outs_[1].data();
  EXPECT_TRUE(refuses([&] { run(); }, "out shares memory with outs[1]"));
}

}  // namespace
}  // namespace foveal::core
