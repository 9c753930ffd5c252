#include "cuda/plan/staging.h"

#include <fmt/format.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "cuda/plan/pass_launch.h"
#include "cuda/plan/sum_types.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kCopyRows{"foveal_copy_rows", "kernels/passes/copy_rows.cuh", "passes::CopyRows"};
constexpr int kChannelStep = 8;

passes::Extent extent_of(const rules::Sequences& sequences, const rules::Layout& layout, int heads) {
  return {layout.packed() ? 1 : sequences.batch_size, sequences.inner_size, layout.rows, heads};
}

i64 row_count(const passes::Extent& extent) { return i64{extent.batch_size} * extent.rows * extent.heads; }

DeviceTensor reserve_copy(LaunchPlan& plan, const char* name, const char* reason, const DeviceTensor& tensor,
                          DType dtype) {
  plan.note([=] { return fmt::format("copy: {}, because {}", name, reason); });
  return reserve_like(plan, tensor, dtype);
}

passes::CopyRowsParams::Axis fastest_axis(const DeviceTensor& tensor) {
  using enum passes::CopyRowsParams::Axis;
  const auto is_finer = [&](i64 stride, int size) {
    return size > 1 && stride != 0 && std::abs(stride) < std::abs(tensor.strides.channel);
  };
  if (is_finer(tensor.strides.head, tensor.extent.heads) &&
      (tensor.strides.row == 0 || std::abs(tensor.strides.head) <= std::abs(tensor.strides.row)))
    return heads;
  return is_finer(tensor.strides.row, tensor.extent.rows) ? rows : channels;
}

}  // namespace

DeviceTensor reserve_like(LaunchPlan& plan, const DeviceTensor& tensor, DType dtype) {
  const passes::Extent& extent = tensor.extent;
  const int width = round_up(tensor.width, core::is_fp8(dtype) ? 2 * kChannelStep : kChannelStep);
  const i64 row = i64{extent.heads} * width;
  const i64 entry = row * extent.rows;
  // An axis of size 1 has stride 0, so that it broadcasts.
  const auto stride = [](i64 size, i64 step) { return size == 1 ? 0 : step; };
  return {.address = plan.reserve(static_cast<std::size_t>(row_count(extent)) * width * core::size_of(dtype)),
          .dtype = dtype,
          .strides = {.outer = stride(extent.batch_size / extent.inner_size, entry * extent.inner_size),
                      .inner = stride(extent.inner_size, entry),
                      .row = row,
                      .head = stride(extent.heads, width),
                      .channel = 1},
          .extent = extent,
          .width = width};
}

void copy_rows(LaunchPlan& plan, const DeviceTensor& source, const DeviceTensor& destination,
               passes::CopyRowsParams known) {
  known.destination.width = destination.width;
  known.extent = source.extent;
  known.fastest = fastest_axis(source);
  known.stores_vectors = misalignment(destination, Reader::threads) == nullptr;
  launch_pass(plan, kCopyRows,
              KernelConfig().type("Source", sum_type(source.dtype)).type("Destination", destination.dtype),
              blocks_for(row_count(source.extent) * known.threads_in_row()), [=](void* workspace) {
                passes::CopyRowsParams params = known;
                params.source = source.in(workspace), params.destination = destination.in(workspace);
                return params;
              });
}

DeviceTensor DeviceTensor::slice(Interval channels) const {
  DeviceTensor part = *this;
  part.address.offset += channels.begin * core::size_of(dtype);
  part.width = round_up(channels.size(), kChannelStep);
  return part;
}

passes::Extent query_extent(const core::Problem& problem) {
  return extent_of(problem.sequences, problem.sequences.queries, problem.query_heads);
}

passes::Extent key_extent(const core::Problem& problem) {
  const rules::PageTable& pages = problem.pages;
  if (pages.given()) return {pages.pool_pages, 1, pages.page_size, problem.key_heads};
  return extent_of(problem.sequences, problem.sequences.keys, problem.key_heads);
}

const char* misalignment(const DeviceTensor& tensor, Reader reader) {
  const rules::Strides& strides = tensor.strides;
  const auto element_bytes = static_cast<i64>(core::size_of(tensor.dtype));
  if (reader == Reader::threads &&
      (tensor.width % kChannelStep != 0 || tensor.width * element_bytes % 16 != 0)) {
    return element_bytes == 1 ? "its head size is not a multiple of 16"
                              : "its head size is not a multiple of 8";
  }
  if (strides.channel != 1) return "its last axis is not contiguous";
  if (reinterpret_cast<std::uintptr_t>(tensor.address.pointer) % 16 != 0)
    return "it does not start on 16 bytes";
  if ((strides.outer | strides.inner | strides.row | strides.head) * element_bytes % 16 != 0) {
    return "a stride is not a multiple of 16 bytes";
  }
  return nullptr;
}

int piece_bytes(const core::Problem& problem) {
  u64 bits = 16;
  for (const DeviceTensor& tensor : keys_and_values(problem)) {
    const rules::Strides& strides = tensor.strides;
    if (strides.channel != 1) return 0;
    bits |= reinterpret_cast<std::uintptr_t>(tensor.address.pointer) |
            (strides.outer | strides.inner | strides.row | strides.head | tensor.width) *
                core::size_of(tensor.dtype);
  }
  const int bytes = 1 << std::countr_zero(bits);
  return bytes < 4 ? 0 : bytes;
}

const char* obstacle(const DeviceTensor& tensor, Reader reader) {
  if (row_count(tensor.extent) == 0) return nullptr;
  if (const char* reason = misalignment(tensor, reader)) return reason;
  const i64 row_limit = (i64{1} << 40) / static_cast<i64>(core::size_of(tensor.dtype));
  if (tensor.extent.rows > 1 && (tensor.strides.row <= 0 || tensor.strides.row >= row_limit)) {
    return "its rows do not follow one another";
  }
  return nullptr;
}

DeviceTensor stage_input(LaunchPlan& plan, const char* name, const DeviceTensor& tensor, DType dtype,
                         Reader reader) {
  const char* reason =
      tensor.dtype == dtype ? obstacle(tensor, reader) : "the tensor cores need it in q's dtype";
  if (reason == nullptr) return tensor;
  const DeviceTensor staged = reserve_copy(plan, name, reason, tensor, dtype);
  copy_rows(plan, tensor, staged);
  return staged;
}

std::array<DeviceTensor, 2> keys_and_values(const core::Problem& problem) {
  return {device_tensor(problem.k, key_extent(problem), problem.head_size),
          device_tensor(problem.v, key_extent(problem), problem.value_size)};
}

DeviceTensor stage_queries(LaunchPlan& plan, const core::Problem& problem, Reader reader) {
  if (!problem.has(Features::fp8_queries)) return stage_queries_as_they_are(plan, problem, reader);
  const DeviceTensor q = device_tensor(problem.q, query_extent(problem), problem.head_size);
  const DeviceTensor widened =
      reserve_copy(plan, "q", "a kernel multiplies in 16 bits", q, problem.element());
  copy_rows(plan, q, widened,
            {.scales = problem.q_scales,
             .boundaries = problem.sequences.queries.boundaries,
             .sequences = problem.sequences.batch_size});
  return widened;
}

DeviceTensor stage_queries_as_they_are(LaunchPlan& plan, const core::Problem& problem, Reader reader) {
  const DeviceTensor q = device_tensor(problem.q, query_extent(problem), problem.head_size);
  return stage_input(plan, "q", q, q.dtype, reader);
}

std::array<DeviceTensor, 2> stage_keys_and_values(LaunchPlan& plan, const core::Problem& problem,
                                                  Reader reader) {
  const auto [k, v] = keys_and_values(problem);
  const DeviceTensor keys = stage_input(plan, "k", k, k.dtype, reader);
  if (problem.values_are_keys() && v.width % kChannelStep == 0) return {keys, keys.slice({0, v.width})};
  return {keys, stage_input(plan, "v", v, v.dtype, reader)};
}

StagedOutput::StagedOutput(LaunchPlan& plan, const char* name, const DeviceTensor& tensor) : tensor_(tensor) {
  if (const char* reason = obstacle(tensor, Reader::threads))
    scratch_ = reserve_copy(plan, name, reason, tensor, tensor.dtype);
}

void StagedOutput::deliver(LaunchPlan& plan) const {
  if (scratch_) copy_rows(plan, *scratch_, tensor_);
}

}  // namespace foveal::cuda
