#include "core/backends.h"

#include "core/plan.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/device.h"
#include "cuda/sm90/backend.h"

namespace foveal::core {
namespace {

const char* name_of(Backend backend) { return backend == Backend::cpu ? "cpu" : "sm90"; }

std::string describe_gpu(const cuda::DeviceInfo& gpu) {
  return join({"cuda:", gpu.index, " (", gpu.name, ", compute capability ", gpu.capability / 10, ".",
               gpu.capability % 10, ")"});
}

template <class PassProblem>
std::unique_ptr<Plan> ask_backend(const PassProblem& problem) {
  if (problem.backend == Backend::cpu) return cpu::make_plan(problem);
  const cuda::DeviceInfo& gpu = cuda::device_info(problem.device.index);
  if (gpu.capability != 90) {
    refuse({"q is on ", describe_gpu(gpu),
            ", but must be on a Hopper GPU (compute capability 9.0, such as an H100) or on the CPU"});
  }
  return cuda::sm90::make_plan(problem, gpu);
}

}  // namespace

Backend choose_backend(Backend requested, Device device) {
  const Backend fitting = device.kind == DeviceKind::cpu ? Backend::cpu : Backend::sm90;
  if (requested != Backend::automatic && requested != fitting) {
    refuse({"the backend asked for is ", name_of(requested), ", but q is on ", device, ", which needs ",
            name_of(fitting)});
  }
  return fitting;
}

void check_backward_dtype(Device device, DType dtype) {
  if (device.kind == DeviceKind::cuda && dtype == DType::float32) {
    refuse_dtype("q", dtype,
                 {"float16 or bfloat16 for a backward on a GPU; float32 has one only on the CPU"});
  }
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
  const std::string place =
      problem.backend == Backend::cpu ? "the CPU" : describe_gpu(cuda::device_info(problem.device.index));
  return join({name_of(problem.backend), ", because q is on ", place});
}

std::unique_ptr<Plan> make_plan(const ForwardProblem& problem) { return ask_backend(problem); }

std::unique_ptr<Plan> make_plan(const BackwardProblem& problem) { return ask_backend(problem); }

}  // namespace foveal::core
