#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "foveal/foveal.h"
#include "refusal.h"

namespace foveal::core {
namespace {

using testing::Each;
using testing::ElementsAre;

/// One sequence that holds one token and gains two, in pages of two. There is one head, with D = 2 and Dv
/// = 1.
class AppendKv : public testing::Test {
 protected:
  testing::AssertionResult refused(const char* words) const {
    return refuses([&] { append_kv(tensors_, options_); }, words);
  }

  std::array<float, 12> k_cache_{};
  std::array<float, 6> v_cache_{};
  std::array<float, 4> k_{1, 2, 3, 4};
  std::array<float, 2> v_{5, 6};
  std::array<float, 4> rotated_q_{};
  std::array<int, 2> table_{2, 0};
  int length_ = 1;

  AppendTensors tensors_{
      .k_cache = MutableTensorView::contiguous(k_cache_.data(), DType::float32, {3, 2, 1, 2}),
      .v_cache = MutableTensorView::contiguous(v_cache_.data(), DType::float32, {3, 2, 1, 1}),
      .k = TensorView::contiguous(k_.data(), DType::float32, {1, 2, 1, 2}),
      .v = TensorView::contiguous(v_.data(), DType::float32, {1, 2, 1, 1}),
      .seqlens = TensorView::contiguous(&length_, DType::int32, {1})};
  AppendOptions options_{.page_table = TensorView::contiguous(table_.data(), DType::int32, {1, 2})};
};

TEST_F(AppendKv, WritesAcrossPages) {
  append_kv(tensors_, options_);
  EXPECT_THAT(k_cache_, ElementsAre(3, 4, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2));
  EXPECT_THAT(v_cache_, ElementsAre(6, 0, 0, 0, 0, 5));
}

TEST_F(AppendKv, TakesNegativeStrides) {
  tensors_.v.data = &v_.back();
  tensors_.v.strides[1] = -1;
  append_kv(tensors_, options_);
  EXPECT_THAT(v_cache_, ElementsAre(5, 0, 0, 0, 0, 6));
}

TEST_F(AppendKv, TurnsKeysAndQueriesByTheirPositions) {
  const std::array<float, 3> cos{1, 0, -1};
  const std::array<float, 3> sin{0, 1, 0};
  options_.rotary = {.cos = TensorView::contiguous(cos.data(), DType::float32, {3, 1}),
                     .sin = TensorView::contiguous(sin.data(), DType::float32, {3, 1})};
  tensors_.q = tensors_.k;
  tensors_.rotated_q = MutableTensorView::contiguous(rotated_q_.data(), DType::float32, {1, 2, 1, 2});
  append_kv(tensors_, options_);
  EXPECT_THAT(rotated_q_, ElementsAre(-2, 1, -3, -4));
  EXPECT_THAT(k_cache_, ElementsAre(-3, -4, 0, 0, 0, 0, 0, 0, 0, 0, -2, 1));
  EXPECT_THAT(v_cache_, ElementsAre(6, 0, 0, 0, 0, 5));
}

TEST_F(AppendKv, DividesByTheScaleOfAnFp8Cache) {
  std::array<std::uint8_t, 6> bytes{};
  const float scale = 2;
  tensors_.k_cache.dtype = tensors_.v_cache.dtype = DType::float8_e4m3;
  tensors_.v_cache.data = bytes.data();
  options_.cache_scales.v = TensorView::contiguous(&scale, DType::float32, {});
  append_kv(tensors_, options_);
  EXPECT_THAT(bytes, ElementsAre(0x44, 0, 0, 0, 0, 0x42));
}

TEST_F(AppendKv, ABadPageStopsTheWritesBeforeItToo) {
  table_[1] = 3;
  EXPECT_TRUE(refused("page_table[0, 1] is 3"));
  EXPECT_THAT(k_cache_, Each(0));
  EXPECT_THAT(v_cache_, Each(0));
}

TEST_F(AppendKv, QNeedsABufferForItsResult) {
  tensors_.q = tensors_.k;
  EXPECT_TRUE(refused("only one of q and rotated_q"));
}

}  // namespace
}  // namespace foveal::core
