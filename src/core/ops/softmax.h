// One checked pass of the stand-alone softmax, as a list of rows.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "foveal/softmax.h"
#include "rules/softmax.h"

namespace foveal::core {

struct RowAxis {
  i64 size = 1;
  rules::SoftmaxOffsets step{};
};

struct SoftmaxProblem {
  bool backward = false;
  Device device{};
  DType dtype = DType::float32;
  /// As rules::SoftmaxOffsets names them. A forward with no mask has no partner.
  const void* input = nullptr;
  const void* partner = nullptr;
  void* result = nullptr;

  /// The axes that number the rows, fastest first. Those that run on in every tensor are joined.
  std::array<RowAxis, kMaxRank - 1> axis_storage{};
  std::size_t axis_count = 0;
  /// 0 if the tensors are empty.
  i64 rows = 0;
  int keys = 0;
  rules::SoftmaxOffsets key_step{};

  float scale = 1;
  bool causal = false;
  i64 diagonal = 0;
  rules::Hiding hiding = rules::Hiding::exact;

  [[nodiscard]] std::span<const RowAxis> axes() const { return {axis_storage.data(), axis_count}; }
};

SoftmaxProblem make_problem(const SoftmaxForwardTensors& tensors, const SoftmaxOptions& options,
                            rules::Hiding hiding = rules::Hiding::exact);
SoftmaxProblem make_problem(const SoftmaxBackwardTensors& tensors, const SoftmaxOptions& options);

}  // namespace foveal::core
