#include "core/backends.h"

#include "core/plan.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/device.h"
#include "cuda/sm80/backend.h"
#include "cuda/sm90/backend.h"

namespace foveal::core {
namespace {

const char* name_of(Backend backend) {
  return backend == Backend::cpu ? "cpu" : backend == Backend::sm80 ? "sm80" : "sm90";
}

std::string describe_gpu(const cuda::DeviceInfo& gpu) {
  return join({"cuda:", gpu.index, " (", gpu.name, ", compute capability ", gpu.capability / 10, ".",
               gpu.capability % 10, ")"});
}

void check_sm90_serves(const Problem& problem, const cuda::DeviceInfo& gpu, bool backward) {
  constexpr const char* kRemedy = "; leave the choice open, or ask for sm80, which has no such limit";
  if (gpu.capability != 90) {
    refuse({"q is on ", describe_gpu(gpu), ", but the sm90 back end needs a Hopper GPU, such as an H100",
            kRemedy});
  }
  if (const int size = greater(problem.head_size, problem.value_size); size > cuda::sm90::kMaxHeadSize) {
    refuse({size == problem.head_size ? "q" : "v", " has head size ", size,
            ", but the sm90 back end takes at most ", cuda::sm90::kMaxHeadSize, kRemedy});
  }
  if (backward && problem.q.dtype == DType::float32)
    refuse_dtype("q", problem.q.dtype, {"float16 or bfloat16 for a backward on the sm90 back end", kRemedy});
}

/// Why a call that names no back end does not get sm90; null if it does. Both passes get the same answer.
const char* sm90_obstacle(const Problem& problem, const cuda::DeviceInfo& gpu) {
  if (gpu.capability != 90) return "sm90 needs a Hopper GPU";
  if (problem.q.dtype == DType::float32) return "sm90 has no tensor-core kernel for float32";
  const bool wide = greater(problem.head_size, problem.value_size) > cuda::sm90::kMaxHeadSize;
  return wide ? "the head is too wide for sm90" : nullptr;
}

Backend gpu_backend(const Problem& problem, const cuda::DeviceInfo& gpu) {
  if (problem.backend != Backend::automatic) return problem.backend;
  return sm90_obstacle(problem, gpu) == nullptr ? Backend::sm90 : Backend::sm80;
}

template <class PassProblem>
std::unique_ptr<cuda::LaunchPlan> ask_gpu_backend(const PassProblem& problem, const cuda::DeviceInfo& gpu) {
  if (gpu_backend(problem, gpu) == Backend::sm80) return cuda::sm80::make_plan(problem, gpu);
  check_sm90_serves(problem, gpu, std::is_same_v<PassProblem, BackwardProblem>);
  return cuda::sm90::make_plan(problem, gpu);
}

template <class PassProblem>
std::unique_ptr<Plan> ask_backend(const PassProblem& problem) {
  if (problem.backend == Backend::cpu) return cpu::make_plan(problem);
  return ask_gpu_backend(problem, usable_gpu("q", problem.device));
}

}  // namespace

Backend choose_backend(Backend requested, Device device) {
  const bool on_cpu = device.kind == DeviceKind::cpu;
  if (requested != Backend::automatic && (requested == Backend::cpu) != on_cpu) {
    refuse({"the backend asked for is ", name_of(requested), ", but q is on ", device, ", which needs ",
            on_cpu ? "cpu" : "sm80 or sm90"});
  }
  return on_cpu ? Backend::cpu : requested;
}

const cuda::DeviceInfo& usable_gpu(const char* name, Device device) {
  const cuda::DeviceInfo& gpu = cuda::device_info(device.index);
  if (gpu.capability < 80) {
    refuse({name, " is on ", device, " (", gpu.name,
            "), but must be on a GPU of compute capability 8.0 or later, or on the CPU"});
  }
  return gpu;
}

std::string describe_backend(const Problem& problem) {
  if (problem.backend == Backend::cpu) return "cpu, because q is on the CPU";
  const cuda::DeviceInfo& gpu = cuda::device_info(problem.device.index);
  if (problem.backend != Backend::automatic)
    return join({name_of(problem.backend), ", as asked, on ", describe_gpu(gpu)});
  if (const char* obstacle = sm90_obstacle(problem, gpu))
    return join({"sm80, on ", describe_gpu(gpu), ", because ", obstacle});
  return join({"sm90, because q is on ", describe_gpu(gpu)});
}

std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const ForwardProblem& problem, const cuda::DeviceInfo& gpu) {
  return ask_gpu_backend(problem, gpu);
}

std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const BackwardProblem& problem, const cuda::DeviceInfo& gpu) {
  return ask_gpu_backend(problem, gpu);
}

std::unique_ptr<Plan> make_plan(const ForwardProblem& problem) { return ask_backend(problem); }

std::unique_ptr<Plan> make_plan(const BackwardProblem& problem) { return ask_backend(problem); }

}  // namespace foveal::core
