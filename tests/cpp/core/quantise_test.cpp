#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "foveal/foveal.h"
#include "refusal.h"

namespace foveal::core {
namespace {

using testing::ElementsAre;
using testing::FloatEq;

/// Two tokens of one channel. q, k and v are all (1, 3).
class Quantise : public testing::Test {
 protected:
  static MutableTensorView rows(void* data, DType dtype) {
    return MutableTensorView::contiguous(data, dtype, {1, 2, 1, 1});
  }
  static MutableTensorView one(float& number) {
    return MutableTensorView::contiguous(&number, DType::float32, {1, 1});
  }

  std::array<std::uint16_t, 2> wide_{0x3f80, 0x4040};
  std::array<std::uint8_t, 2> q8_{}, k8_{}, v8_{};
  std::array<float, 2> q_scale_{}, shift_{};
  float k_scale_ = 0;
  float v_scale_ = 0;
  TensorView input_ = rows(wide_.data(), DType::bfloat16).read_only();
  QuantiseTensors tensors_{.q = input_,
                           .k = input_,
                           .v = input_,
                           .q8 = rows(q8_.data(), DType::float8_e4m3),
                           .k8 = rows(k8_.data(), DType::float8_e4m3),
                           .v8 = rows(v8_.data(), DType::float8_e4m3),
                           .q_scale = rows(q_scale_.data(), DType::float32),
                           .k_scale = one(k_scale_),
                           .v_scale = one(v_scale_)};
};

TEST_F(Quantise, GivesEachQueryItsOwnScale) {
  EXPECT_EQ(workspace_size(tensors_), 0);
  quantise(tensors_);
  EXPECT_THAT(q8_, ElementsAre(0x7e, 0x7e));
  EXPECT_THAT(q_scale_, ElementsAre(FloatEq(1.0F / 448), FloatEq(3.0F / 448)));
  EXPECT_FLOAT_EQ(v_scale_, 3.0F / 448);
}

TEST_F(Quantise, CentresTheKeysOnlyIfItCanReportTheShift) {
  constexpr int kSign = 0x80;
  quantise(tensors_);
  EXPECT_EQ(k8_[0] & kSign, 0);
  tensors_.shift = MutableTensorView::contiguous(shift_.data(), DType::float32, {1, 1, 2});
  quantise(tensors_);
  EXPECT_EQ(k8_[0], k8_[1] | kSign);
  EXPECT_THAT(shift_, ElementsAre(2, 6));
}

TEST_F(Quantise, RefusesPagesAndOtherDtypes) {
  EXPECT_TRUE(refuses([&] { quantise(tensors_, {.page_table = input_}); }, "page_table is given"));
  tensors_.k8.dtype = DType::float8_e5m2;
  EXPECT_TRUE(refuses<DTypeError>([&] { quantise(tensors_); }, "k8 has dtype float8_e5m2"));
}

}  // namespace
}  // namespace foveal::core
