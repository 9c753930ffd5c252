// foveal._native. It knows no framework: Python supplies the tensors' capsules, memory, stream and threads.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "api/backends.h"
#include "api/execute.h"
#include "api/explain.h"
#include "api/warm/any_size.h"
#include "core/options.h"
#include "core/problem.h"
#include "cpu/backend.h"
#include "cuda/plan/functions/classify.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/runtime/nvrtc.h"
#include "python/append_and_merge.h"
#include "python/kernels.h"
#include "python/options.h"
#include "python/quantise.h"
#include "python/small_call.h"
#include "python/softmax.h"
#include "python/tensors.h"
#include "rules/residual.h"

namespace foveal::python {
namespace {

/// The tuples hold the tensors in the order of the structs' members.
template <class Pass>
Pass read_tensors(const nb::tuple& values, Tensors& tensors);

template <>
ForwardTensors read_tensors(const nb::tuple& values, Tensors& tensors) {
  return {.q = tensors.input(values[0], "q"),
          .k = tensors.input(values[1], "k"),
          .v = tensors.input(values[2], "v"),
          .out = tensors.output(values[3], "out"),
          .lse = tensors.optional_output(values[4], "lse"),
          .stats = tensors.optional_output(values[5], "stats"),
          .residual = tensors.optional_output(values[6], "residual")};
}

template <>
BackwardTensors read_tensors(const nb::tuple& values, Tensors& tensors) {
  // Any gradients of captured tensors come before the residual.
  constexpr std::size_t kFirstCaptured = 14;
  core::CapturedGradients of_captured;
  for (std::size_t at = kFirstCaptured; at + 1 < values.size(); ++at) {
    if (values[at].is_none()) continue;
    of_captured.resize(at - kFirstCaptured);
    of_captured.emplace_back(tensors.output(values[at], "a captured tensor's gradient"));
  }
  return {.q = tensors.input(values[0], "q"),
          .k = tensors.input(values[1], "k"),
          .v = tensors.input(values[2], "v"),
          .out = tensors.input(values[3], "out"),
          .lse = tensors.optional_input(values[4], "lse"),
          .stats = tensors.optional_input(values[5], "stats"),
          .grad_out = tensors.input(values[6], "grad_out"),
          .grad_lse = tensors.optional_input(values[7], "grad_lse"),
          .grad_q = tensors.output(values[8], "grad_q"),
          .grad_k = tensors.output(values[9], "grad_k"),
          .grad_v = tensors.output(values[10], "grad_v"),
          .grad_bias = {tensors.optional_output(values[11], "grad_bias[0]"),
                        tensors.optional_output(values[12], "grad_bias[1]")},
          .grad_sinks = tensors.optional_output(values[13], "grad_sinks"),
          .residual = tensors.optional_input(values[values.size() - 1], "residual"),
          .grad_captured = std::move(of_captured)};
}

template <class Pass>
auto read_problem(const nb::tuple& values, const nb::dict& keywords, Tensors& tensors) {
  const Pass pass = read_tensors<Pass>(values, tensors);
  const AllOptions options = read_options(keywords, tensors);
  return core::make_problem(pass, options, options.private_options);
}

template <class Pass>
void run(const nb::tuple& values, const nb::dict& keywords, nb::handle to_capsule, nb::handle get_workspace,
         std::uintptr_t stream, int threads) {
  Tensors tensors(to_capsule);
  const auto problem = read_problem<Pass>(values, keywords, tensors);
  const auto plan = api::make_plan(problem);
  std::span<std::byte> workspace;
  if (const std::size_t bytes = plan->workspace_bytes(); bytes > 0) {
    // PyTorch aligns CPU memory to only 64 bytes.
    workspace = tensors.workspace(get_workspace(values[0], bytes + kWorkspaceAlignment), problem.device);
  }
  const nb::gil_scoped_release release;
  api::execute(problem, *plan,
               {.workspace = workspace.data(),
                .workspace_bytes = workspace.size(),
                .stream = reinterpret_cast<void*>(stream),  // NOLINT(performance-no-int-to-ptr)
                .threads = threads});
}

template <class Pass>
std::string explain(const nb::tuple& values, const nb::dict& keywords, nb::handle to_capsule) {
  Tensors tensors(to_capsule);
  const auto problem = read_problem<Pass>(values, keywords, tensors);
  return api::explain(problem, *api::make_plan(problem));
}

/// The call as if it were on a GPU, for planning alone.
template <class Pass>
auto read_gpu_problem(const nb::tuple& values, const nb::dict& keywords, Tensors& tensors) {
  const Pass pass = read_tensors<Pass>(values, tensors);
  AllOptions options = read_options(keywords, tensors);
  // The tensors may be on the CPU.
  const Backend requested = std::exchange(options.backend, Backend::automatic);
  auto problem = core::make_problem(pass, options, options.private_options);
  problem.device = {.kind = DeviceKind::cuda};
  problem.backend = core::choose_backend(requested, problem.device);
  return problem;
}

/// Entry and text of each kernel that the call would launch on a GPU of that compute capability.
template <class Pass>
nb::list pass_sources(const nb::tuple& values, const nb::dict& keywords, nb::handle to_capsule,
                      int capability) {
  Tensors tensors(to_capsule);
  const auto problem = read_gpu_problem<Pass>(values, keywords, tensors);
  return list_sources(api::make_gpu_plan(problem, cuda::typical_device(capability))->sources());
}

template <class Pass>
nb::list new_sources(api::AnySize& any_size, const nb::tuple& values, const nb::dict& keywords,
                     nb::handle to_capsule) {
  Tensors tensors(to_capsule);
  return list_sources(any_size.new_sources(read_gpu_problem<Pass>(values, keywords, tensors)));
}

template <class Pass>
void bind_pass(nb::module_& module, nb::class_<api::AnySize>& any_size, const std::string& name) {
  module.def(name.c_str(), run<Pass>);
  module.def(("explain_" + name).c_str(), explain<Pass>);
  module.def((name + "_sources").c_str(), pass_sources<Pass>);
  any_size.def((name + "_sources").c_str(), new_sources<Pass>);
}

/// The arguments are the classes, and the options that hold the mask function and the block grid.
struct ClassifyCall {
  core::ClassifyProblem problem;

  ClassifyCall(const nb::tuple& values, Tensors& views) {
    const MaskOptions mask = read_options(values[1], views).mask;
    problem = core::make_problem(mask.function.value_or(Function{}), mask.blocks.value_or(BlockMask{}).grid,
                                 views.output(values[0], "classes"));
  }

  void run(const Resources& resources) const { api::execute(problem, resources); }

  void plan(cuda::LaunchPlan& plan, const cuda::DeviceInfo& /*gpu*/) const {
    cuda::classify_function(plan, problem, problem.classes, {});
  }
};

std::vector<cuda::DeviceInfo> devices() {
  std::vector<cuda::DeviceInfo> all(static_cast<std::size_t>(cuda::device_count()));
  for (int index = 0; cuda::DeviceInfo& device : all) device = cuda::device_info(index++);
  return all;
}

/// The version of the NVRTC that serves such a GPU in this machine, and the architecture that it compiles
/// for.
nb::tuple nvrtc_for(int capability) {
  cuda::nvrtc::require_loadable(capability);
  return nb::make_tuple(cuda::nvrtc::version(capability), cuda::nvrtc::architecture(capability));
}

/// Where NVIDIA's wheels for CUDA 13 and 12 put NVRTC.
std::vector<std::filesystem::path> wheel_folders() {
  std::vector<std::filesystem::path> folders;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path")) {
    std::filesystem::path packages;
    // A relative entry would load code from whatever the working directory is by then.
    if (!nb::try_cast(entry, packages) || !packages.is_absolute()) continue;
    folders.push_back(packages / "nvidia/cu13/lib");
    folders.push_back(packages / "nvidia/cuda_nvrtc/lib");
  }
  return folders;
}

void translate_dtype_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const DTypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

void bind(nb::module_& module) {
  cuda::nvrtc::set_search_path(wheel_folders());
  nb::register_exception_translator(translate_dtype_error);

  module.attr("version") = FOVEAL_VERSION;
  module.attr("max_head_size") = core::kMaxHeadSize;
  module.attr("max_captured_tensors") = kMaxCapturedTensors;
  module.attr("residual_alignment") = rules::kResidualAlignment;
  module.def("read_directly", read_directly);
  bind_append_and_merge(module);
  bind_quantise(module);
  bind_call<ClassifyCall>(module, "classify");
  nb::class_<api::AnySize> any_size(module, "AnySize");
  any_size.def(nb::new_([](int capability) { return api::AnySize(cuda::typical_device(capability)); }));
  bind_pass<ForwardTensors>(module, any_size, "forward");
  bind_pass<BackwardTensors>(module, any_size, "backward");
  bind_softmax(module, any_size);
  bind_kernels(module);

  nb::class_<cuda::DeviceInfo>(module, "DeviceInfo")
      .def_ro("index", &cuda::DeviceInfo::index)
      .def_ro("name", &cuda::DeviceInfo::name)
      .def_ro("capability", &cuda::DeviceInfo::capability)
      .def_ro("sm_count", &cuda::DeviceInfo::sm_count);
  module.def("devices", devices);
  module.def("nvrtc_for", nvrtc_for);
  module.def("cache_directory", [] { return cuda::cache_directory().string(); });
  module.def("cpu_instruction_set", cpu::instruction_set);
}

}  // namespace
}  // namespace foveal::python

NB_MODULE(_native, module) { foveal::python::bind(module); }
