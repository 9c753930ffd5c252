#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "core/ops/softmax.h"
#include "foveal/foveal.h"
#include "refusal.h"

namespace foveal::core {
namespace {

using testing::FloatNear;
using testing::Pointwise;

/// Two rows whose weights are 1, 2, 5 and 1, 1, 2 at a scale of 2.
struct Softmax : testing::Test {
  std::array<float, 6> x{0, std::log(2.F) / 2, std::log(5.F) / 2, 0, 0, std::log(2.F) / 2};
  std::array<std::uint8_t, 3> hidden{0, 7, 0};
  std::array<float, 6> out{};
  SoftmaxForwardTensors tensors{.x = TensorView::contiguous(x.data(), DType::float32, {2, 3}),
                                .out = MutableTensorView::contiguous(out.data(), DType::float32, {2, 3})};

  static auto near(const std::vector<float>& values) { return Pointwise(FloatNear(1e-6F), values); }

  template <class Error = std::invalid_argument>
  [[nodiscard]] testing::AssertionResult is_refused(const char* words) const {
    return refuses<Error>([&] { scaled_masked_softmax(tensors); }, words);
  }
};

TEST_F(Softmax, ScalesAndHides) {
  scaled_masked_softmax(tensors, {.scale = 2});
  EXPECT_THAT(out, near({0.125, 0.25, 0.625, 0.25, 0.25, 0.5}));
  scaled_masked_softmax(tensors, {.scale = 2, .causal = true});
  EXPECT_THAT(out, near({1 / 3.F, 2 / 3.F, 0, 0.25, 0.25, 0.5}));
  tensors.hidden = TensorView::contiguous(hidden.data(), DType::uint8, {3});
  scaled_masked_softmax(tensors, {.scale = 2, .causal = true});
  EXPECT_THAT(out, near({1, 0, 0, 1 / 3.F, 0, 2 / 3.F}));
}

TEST_F(Softmax, TakesNegativeStrides) {
  tensors.x.data = &x.back();
  tensors.x.strides = {-3, -1};
  tensors.out.strides = {1, 2};
  scaled_masked_softmax(tensors, {.scale = 2});
  EXPECT_THAT(out, near({0.5, 0.625, 0.25, 0.25, 0.25, 0.125}));
}

TEST_F(Softmax, BackwardIgnoresTheGradientOfAZero) {
  out = {0.5, 0.5, 0, 0.25, 0.25, 0.5};
  const std::array<float, 6> grad_out{1, 3, NAN, 4, 0, 2};
  std::array<float, 6> grad_x{};
  scaled_masked_softmax_backward(
      {.out = tensors.out.read_only(),
       .grad_out = TensorView::contiguous(grad_out.data(), DType::float32, {2, 3}),
       .grad_x = MutableTensorView::contiguous(grad_x.data(), DType::float32, {2, 3})},
      {.scale = 2});
  EXPECT_THAT(grad_x, near({-1, 1, 0, 1, -1, 0}));
}

TEST_F(Softmax, AnEmptyCallNeedsNoMemory) {
  EXPECT_NO_THROW(
      scaled_masked_softmax({.x = TensorView::contiguous(nullptr, DType::float16, {4, 0}),
                             .out = MutableTensorView::contiguous(nullptr, DType::float16, {4, 0})}));
}

TEST_F(Softmax, RefusesAResultUnlikeX) {
  tensors.out.shape = {3, 2};
  EXPECT_TRUE(is_refused("out has shape [3, 2], but must have x's shape, [2, 3]"));
  tensors.out.dtype = DType::bfloat16;
  EXPECT_TRUE(is_refused<DTypeError>("float32 like x"));
}

TEST_F(Softmax, RefusesAResultWithoutMemoryOfItsOwn) {
  tensors.out.data = x.data();
  EXPECT_TRUE(is_refused("out shares memory with x"));
  tensors.out.strides = {0, 1};
  EXPECT_TRUE(is_refused("out overlaps itself"));
  tensors.out.data = nullptr;
  EXPECT_TRUE(is_refused("null pointer"));
  tensors.out.device = {.kind = DeviceKind::cuda};
  EXPECT_TRUE(is_refused("out is on cuda:0"));
}

TEST_F(Softmax, RefusesABadInput) {
  tensors.x.data = reinterpret_cast<const char*>(x.data()) + 2;
  EXPECT_TRUE(is_refused("x starts in the middle of an element"));
  tensors.x.shape = {-2, 3};
  EXPECT_TRUE(is_refused("no size may be negative"));
}

TEST_F(Softmax, RefusesRowsTooManyToCount) {
  tensors.x.rank = tensors.out.rank = 3;
  tensors.x.strides = {0, 0, 1};
  tensors.out.strides = {1, 1, 1};
  // Their product wraps round to 0, which would pass for an empty call.
  tensors.x.shape = tensors.out.shape = {i64{1} << 32, i64{1} << 32, 3};
  EXPECT_TRUE(is_refused("x has shape [4294967296, 4294967296, 3], but a tensor may have at most 2^60"));
}

TEST_F(Softmax, RefusesABackwardInPlace) {
  const SoftmaxBackwardTensors in_place{
      .out = tensors.x, .grad_out = tensors.out.read_only(), .grad_x = tensors.out};
  EXPECT_TRUE(
      refuses([&] { scaled_masked_softmax_backward(in_place); }, "grad_x shares memory with grad_out"));
}

TEST_F(Softmax, RefusesANegativeThreadCount) {
  EXPECT_TRUE(refuses([&] { scaled_masked_softmax(tensors, {}, {.threads = -1}); }, "threads is -1"));
}

TEST_F(Softmax, JoinsTheAxesThatRunOnInEveryTensor) {
  const auto sizes = [&](const SoftmaxOptions& options) {
    const SoftmaxProblem problem = make_problem(tensors, options);
    std::vector<i64> found;
    for (const RowAxis& axis : problem.axes()) found.push_back(axis.size);
    return found;
  };
  tensors = {.x = TensorView::contiguous(x.data(), DType::float32, {2, 3, 5, 7}),
             .out = MutableTensorView::contiguous(out.data(), DType::float32, {2, 3, 5, 7})};
  EXPECT_THAT(sizes({}), testing::ElementsAre(30));
  EXPECT_THAT(sizes({.causal = true}), testing::ElementsAre(5, 6));
  tensors.hidden = TensorView::contiguous(hidden.data(), DType::boolean, {2, 1, 1, 7});
  EXPECT_THAT(sizes({}), testing::ElementsAre(15, 2));
}

}  // namespace
}  // namespace foveal::core
