// The fixture of the tests of make_problem.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/problem.h"
#include "refusal.h"

namespace foveal::core {

using Shape = std::initializer_list<std::int64_t>;

/// A valid call with B=2, Sq=3, Sk=5, Hq=4, Hk=2, D=16 and Dv=8, for each test to change.
class MakeProblem : public testing::Test {
 protected:
  MakeProblem() { reset(); }

  /// make_problem reads no contents, so a tensor needs only an address of its own.
  MutableTensorView output(Shape shape, DType dtype = DType::bfloat16) {
    return MutableTensorView::contiguous(&memory_.at(used_++), dtype, shape, device_);
  }

  TensorView input(Shape shape, DType dtype = DType::bfloat16) { return output(shape, dtype).read_only(); }

  void reset() {
    used_ = 0;
    forward_ = {.q = input({2, 3, 4, 16}),
                .k = input({2, 5, 2, 16}),
                .v = input({2, 5, 2, 8}),
                .out = output({2, 3, 4, 8})};
    backward_ = {.q = forward_.q,
                 .k = forward_.k,
                 .v = forward_.v,
                 .out = forward_.out.read_only(),
                 .stats = input({2, 4, 3, 2}, DType::float32),
                 .grad_out = input({2, 3, 4, 8}),
                 .grad_q = output({2, 3, 4, 16}),
                 .grad_k = output({2, 5, 2, 16}),
                 .grad_v = output({2, 5, 2, 8})};
    options_ = {};
    private_options_ = {};
  }

  /// With Dv = D.
  void resize(Shape q, Shape k, DType dtype = DType::bfloat16) {
    forward_ = {.q = input(q, dtype), .k = input(k, dtype), .v = input(k, dtype), .out = output(q, dtype)};
  }

  [[nodiscard]] ForwardProblem forward() const { return make_problem(forward_, options_, private_options_); }
  [[nodiscard]] BackwardProblem backward() const {
    return make_problem(backward_, options_, private_options_);
  }

  /// These two go back to the valid call afterwards.
  template <class Error = std::invalid_argument>
  testing::AssertionResult forward_refuses(const char* words) {
    return then_reset(refuses<Error>([&] { static_cast<void>(forward()); }, words));
  }

  template <class Error = std::invalid_argument>
  testing::AssertionResult backward_refuses(const char* words) {
    return then_reset(refuses<Error>([&] { static_cast<void>(backward()); }, words));
  }

  Device device_{};
  ForwardTensors forward_{};
  BackwardTensors backward_{};
  Options options_{};
  PrivateOptions private_options_{};

 private:
  testing::AssertionResult then_reset(const testing::AssertionResult& result) {
    reset();
    return result;
  }

  std::array<std::int64_t, 64> memory_{};
  std::size_t used_ = 0;
};

}  // namespace foveal::core
