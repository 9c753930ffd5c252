#include "cuda/plan/launch_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <limits>
#include <ranges>
#include <stdexcept>

#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"

namespace foveal::cuda {

Address LaunchPlan::reserve(std::size_t bytes) {
  const Address address{.in_workspace = true, .offset = workspace_bytes_};
  workspace_bytes_ += round_up(bytes, kWorkspaceAlignment);
  return address;
}

void LaunchPlan::add(KernelSource source, const Geometry& geometry, Step step) {
  if (geometry.blocks == 0) return;
  check_count(geometry.blocks);
  sources_.push_back(std::move(source));
  steps_.emplace_back(geometry, std::move(step));
}

std::vector<std::string> LaunchPlan::notes() const {
  std::vector<std::string> lines;
  lines.reserve(notes_.size());
  for (const auto& note : notes_) lines.push_back(note());
  return lines;
}

std::string LaunchPlan::describe() const {
  std::vector<std::string> lines = notes();
  const auto entries = sources_ | std::views::transform(&KernelSource::entry);
  lines.push_back(sources_.empty() ? "kernels: none" : fmt::format("kernels: {}", fmt::join(entries, " ")));
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

void LaunchPlan::run(const Resources& resources) const {
  const DeviceScope scope(device_);
  const std::vector<CUkernel> kernels = load_kernels(sources_, device_);
  const bool can_start_early = device_info(device_).capability >= 90;
  const auto run_steps = [&](std::size_t begin, std::size_t end, int turn) {
    for (std::size_t i = begin; i < end; ++i) {
      const auto& [geometry, step] = steps_[i];
      step(resources.workspace, {kernels[i], geometry, resources.stream, can_start_early && i > 0, turn});
    }
  };
  run_steps(0, loop_.begin, 0);
  for (int turn = 0; turn < loop_.turns; ++turn) run_steps(loop_.begin, loop_.end, turn);
  run_steps(loop_.end, steps_.size(), 0);
}

void LaunchPlan::Launcher::enqueue(void* params) const {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (starts_early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (geometry.cluster_blocks > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(geometry.cluster_blocks), 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(geometry.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(geometry.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(geometry.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  // The driver takes a kernel in place of a function, and finds its context from the stream.
  const CUresult result =
      driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(kernel), &params, nullptr);
  if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) {
    throw std::runtime_error(
        fmt::format("this call needs a cluster of {} SMs, which its CUDA context lacks; use a green context "
                    "that was split off with the default flags, or the whole GPU",
                    geometry.cluster_blocks));
  }
  check(result, "launching a kernel");
}

void check_count(i64 tiles) {
  constexpr i64 kLimit = i64{1} << 30;
  if (tiles <= kLimit) return;
  throw std::invalid_argument(
      fmt::format("batch size, heads and lengths make {} tiles of work, but one call on a GPU takes at most "
                  "{}; split the batch",
                  tiles, kLimit));
}

}  // namespace foveal::cuda
