#include "python/quantise.h"

#include "cuda/ops/quantise.h"
#include "python/options.h"
#include "python/small_call.h"

namespace foveal::python {
namespace {

/// The arguments are the members of QuantiseTensors, the options, and a function that makes a workspace.
struct QuantiseCall {
  api::QuantisePlan planned;
  std::span<std::byte> workspace;

  QuantiseCall(const nb::tuple& values, Tensors& views)
      : planned(core::make_problem(QuantiseTensors{.q = views.input(values[0], "q"),
                                                   .k = views.input(values[1], "k"),
                                                   .v = views.input(values[2], "v"),
                                                   .q8 = views.output(values[3], "q8"),
                                                   .k8 = views.output(values[4], "k8"),
                                                   .v8 = views.output(values[5], "v8"),
                                                   .q_scale = views.output(values[6], "q_scale"),
                                                   .k_scale = views.output(values[7], "k_scale"),
                                                   .v_scale = views.output(values[8], "v_scale"),
                                                   .shift = views.optional_output(values[9], "shift")},
                                   read_options(values[10], views).sequences)) {
    if (const std::size_t bytes = planned.workspace_bytes(); bytes > 0)
      workspace =
          views.workspace(values[11](values[0], bytes + kWorkspaceAlignment), planned.problem().device);
  }

  void run(Resources resources) const {
    resources.workspace = workspace.data(), resources.workspace_bytes = workspace.size();
    planned.execute(resources);
  }

  void plan(cuda::LaunchPlan& plan, const cuda::DeviceInfo& /*gpu*/) const {
    cuda::plan_quantise(plan, planned.problem());
  }
};

}  // namespace

void bind_quantise(nb::module_& module) { bind_call<QuantiseCall>(module, "quantise"); }

}  // namespace foveal::python
