#include "api/backends.h"

#include "core/options.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/families/registry.h"
#include "cuda/families/sm90/wide/family.h"

namespace foveal::api {
namespace {

using core::refuse, core::refuse_dtype;

std::string describe_gpu(const cuda::DeviceInfo& gpu) {
  return fmt::format("cuda:{} ({}, compute capability {}.{})", gpu.index, gpu.name, gpu.capability / 10,
                     gpu.capability % 10);
}

/// Under key_indices, a family of all back ends takes what is left.
const char* wide_obstacle(const core::Problem& problem) {
  return cuda::sm90::wide::is_wide(problem) && !problem.has(Features::key_indices)
             ? cuda::sm90::wide::find_obstacle(problem)
             : nullptr;
}

void check_sm90_serves(const core::Problem& problem, const cuda::DeviceInfo& gpu, bool backward) {
  constexpr const char* kRemedy = "; leave the choice open, or ask for sm80, which has no such limit";
  if (gpu.capability != 90) {
    refuse("q is on {}, but the sm90 back end needs a Hopper GPU, such as an H100{}", describe_gpu(gpu),
           kRemedy);
  }
  if (const char* obstacle = wide_obstacle(problem)) {
    refuse("q has head size {} and v has {}, which the sm90 back end does not take here, because {}{}",
           problem.head_size, problem.value_size, obstacle, kRemedy);
  }
  if (backward && problem.q.dtype == DType::float32)
    refuse_dtype("q", problem.q.dtype,
                 fmt::format("float16 or bfloat16 for a backward on the sm90 back end{}", kRemedy));
}

/// Why a call that names no back end does not get sm90; null if it does. Both passes get the same answer.
const char* sm90_obstacle(const core::Problem& problem, const cuda::DeviceInfo& gpu) {
  if (gpu.capability != 90) return "sm90 needs a Hopper GPU";
  if (problem.q.dtype == DType::float32) return "sm90 has no tensor-core kernel for float32";
  if (problem.has(Features::token_scales)) return "sm90 takes no scales for each token";
  return wide_obstacle(problem);
}

Backend gpu_backend(const core::Problem& problem, const cuda::DeviceInfo& gpu) {
  if (problem.backend != Backend::automatic) return problem.backend;
  return sm90_obstacle(problem, gpu) == nullptr ? Backend::sm90 : Backend::sm80;
}

template <class PassProblem>
std::unique_ptr<cuda::LaunchPlan> ask_gpu_backend(const PassProblem& problem, const cuda::DeviceInfo& gpu) {
  const Backend backend = gpu_backend(problem, gpu);
  if (backend == Backend::sm90)
    check_sm90_serves(problem, gpu, std::is_same_v<PassProblem, core::BackwardProblem>);
  return cuda::make_plan(problem, backend, gpu);
}

template <class PassProblem>
std::unique_ptr<core::Plan> ask_backend(const PassProblem& problem) {
  if (problem.backend != Backend::cpu) return ask_gpu_backend(problem, usable_gpu("q", problem.device));
  if (!has_only(problem.features, cpu::kFeatures))
    refuse("the cpu back end does not take {}", core::names_of(problem.features - cpu::kFeatures));
  return cpu::make_plan(problem);
}

}  // namespace

const cuda::DeviceInfo& usable_gpu(const char* name, Device device) {
  const cuda::DeviceInfo& gpu = cuda::device_info(device.index);
  if (gpu.capability < 80) {
    refuse("{} is on {} ({}), but must be on a GPU of compute capability 8.0 or later, or on the CPU", name,
           device, gpu.name);
  }
  return gpu;
}

std::string describe_backend(const core::Problem& problem) {
  if (problem.backend == Backend::cpu) return "cpu, because q is on the CPU";
  const cuda::DeviceInfo& gpu = cuda::device_info(problem.device.index);
  if (problem.backend != Backend::automatic)
    return fmt::format("{}, as asked, on {}", problem.backend, describe_gpu(gpu));
  if (const char* obstacle = sm90_obstacle(problem, gpu))
    return fmt::format("sm80, on {}, because {}", describe_gpu(gpu), obstacle);
  return fmt::format("sm90, because q is on {}", describe_gpu(gpu));
}

std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const core::ForwardProblem& problem,
                                                const cuda::DeviceInfo& gpu) {
  return ask_gpu_backend(problem, gpu);
}

std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const core::BackwardProblem& problem,
                                                const cuda::DeviceInfo& gpu) {
  return ask_gpu_backend(problem, gpu);
}

std::unique_ptr<core::Plan> make_plan(const core::ForwardProblem& problem) { return ask_backend(problem); }

std::unique_ptr<core::Plan> make_plan(const core::BackwardProblem& problem) { return ask_backend(problem); }

}  // namespace foveal::api
