// Kernels move rows 16 bytes at a time. A tensor whose layout does not allow that goes through a copy in the
// workspace.
#pragma once

#include <array>
#include <optional>

#include "core/problem.h"
#include "cuda/plan/launch_plan.h"
#include "kernels/passes/params.h"
#include "rules/residual.h"

namespace foveal::cuda {

/// A tensor of the caller's or in the workspace.
struct DeviceTensor {
  Address address{};
  DType dtype = DType::float32;
  rules::Strides strides{};
  passes::Extent extent{};
  int width = 0;

  [[nodiscard]] Rows in(void* workspace) const { return {address.in(workspace), strides, width}; }
  /// Some channels of a staged tensor, as far as the next multiple of 8.
  [[nodiscard]] DeviceTensor slice(Interval channels) const;
};

passes::Extent query_extent(const core::Problem& problem);
passes::Extent key_extent(const core::Problem& problem);

template <class Memory>
DeviceTensor device_tensor(const core::BasicRows<Memory>& rows, const passes::Extent& extent, int width) {
  return {{.pointer = rows.data}, rows.dtype, rows.strides, extent, width};
}

/// For an LSE or stats, which kernels access one element at a time.
template <class Memory>
Rows scalar_rows(const core::BasicRows<Memory>& rows) {
  return {const_cast<void*>(rows.data), rows.strides};
}

/// The output's residual, which is never staged.
template <class Problem>
Rows residual_rows(const Problem& problem) {
  Rows rows = scalar_rows(problem.residual);
  if (rows.data != nullptr) rows.width = round_up(problem.value_size, rules::kResidualAlignment);
  return rows;
}

/// Room in the workspace for a contiguous tensor of the same extent, whose width is rounded up to 8 channels
/// and to 16 bytes.
DeviceTensor reserve_like(LaunchPlan& plan, const DeviceTensor& tensor, DType dtype);

/// Adds the kernel that copies, from any layout and dtype to any other. `known` may have scales.
void copy_rows(LaunchPlan& plan, const DeviceTensor& source, const DeviceTensor& destination,
               passes::CopyRowsParams known = {});

/// TMA can stop at any width, but threads take 8 channels at a time.
enum class Reader : std::uint8_t { tma, threads };

/// Why rows cannot be read 16 bytes at a time, or null.
const char* misalignment(const DeviceTensor& tensor, Reader reader);

/// The largest of 16, 8 and 4 bytes in whose aligned pieces threads can copy both K and V, or 0.
int piece_bytes(const core::Problem& problem);

/// Why a reader cannot use the tensor in place, or null.
const char* obstacle(const DeviceTensor& tensor, Reader reader);

/// The tensor itself, or a copy of it in `dtype` that the plan now makes.
DeviceTensor stage_input(LaunchPlan& plan, const char* name, const DeviceTensor& tensor, DType dtype,
                         Reader reader);

/// K and V as they are.
std::array<DeviceTensor, 2> keys_and_values(const core::Problem& problem);

/// In Problem::element. Widening fp8 queries applies their scales.
DeviceTensor stage_queries(LaunchPlan& plan, const core::Problem& problem, Reader reader);
DeviceTensor stage_queries_as_they_are(LaunchPlan& plan, const core::Problem& problem, Reader reader);
std::array<DeviceTensor, 2> stage_keys_and_values(LaunchPlan& plan, const core::Problem& problem,
                                                  Reader reader);

class StagedOutput {
 public:
  StagedOutput(LaunchPlan& plan, const char* name, const DeviceTensor& tensor);

  /// Where kernels write.
  [[nodiscard]] const DeviceTensor& target() const { return scratch_ ? *scratch_ : tensor_; }

  /// Call once every kernel that writes the target is in the plan.
  void deliver(LaunchPlan& plan) const;

 private:
  DeviceTensor tensor_;
  std::optional<DeviceTensor> scratch_;
};

}  // namespace foveal::cuda
