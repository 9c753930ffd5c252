#include "cuda/decode/launch.h"
#include "cuda/evoformer/backend.h"
#include "cuda/padding.h"
#include "cuda/sm90/attention_kernel.h"
#include "cuda/sm90/backend.h"
#include "cuda/sm90/routing.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kForward{"foveal_forward", "kernels/sm90/forward.cuh", "sm90::Forward"};

/// Returns the schedule's state.
Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const DeviceTensor& q, const DeviceTensor& out, int fewest_queries) {
  const Inputs inputs = stage_inputs(plan, problem, q);
  const ForwardTiling tiling = choose_forward_tiling(problem);
  KernelConfig config = attention_config(problem, tiling, problem.out.dtype);
  config.flag("kQueriesInRegisters", tiling.queries_in_registers).flag("kTakesTurns", tiling.takes_turns);
  const AttentionKernel kernel(plan, problem, device, tiling, {.fewest_rows = fewest_queries});
  kernel.launch(plan, kForward, config, inputs,
                [out, lse = scalar_rows(problem.lse), stats = scalar_rows(problem.stats)](void* workspace) {
                  return foveal::sm90::ForwardParams{.out = out.in(workspace), .lse = lse, .stats = stats};
                });
  return kernel.schedule().state;
}

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, const DeviceInfo& device) {
  if (const auto roles = evoformer::bias_roles(problem)) return evoformer::make_plan(problem, *roles, device);
  auto plan = std::make_unique<LaunchPlan>(device.index);
  const Routing routing = route(problem);
  const bool decodes = routing.few.size() > 0 || routing.obstacle != nullptr;
  const DeviceTensor q = stage_queries(*plan, problem, decodes ? Reader::threads : Reader::copy_engine);
  const StagedOutput out(*plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));

  // The first kernel notes whether sequences overlap.
  Address state{};
  const auto launch_decode = [&](Interval counts, int expected) {
    const bool checks = !state.in_workspace && problem.sequences.queries.packed();
    const Address noted = decode::launch(*plan, problem, device, {counts, expected, q, out.target(), checks});
    if (checks) state = noted;
  };
  if (routing.obstacle != nullptr) {
    plan->note([=] { return std::string(kForward.entry) + " is not used, because " + routing.obstacle; });
    launch_decode(routing.many, rules::kMaxRows);
  } else if (routing.many.size() > 0) {
    state = launch_forward(*plan, problem, device, q, out.target(), routing.many.begin);
  }
  if (routing.few.size() > 0) launch_decode(routing.few, routing.expected_queries);

  if (problem.sequences.queries.ragged()) {
    fill_query_padding(*plan, problem, state, out.target(), scalar_rows(problem.lse),
                       scalar_rows(problem.stats));
  }
  out.deliver(*plan);
  return plan;
}

}  // namespace foveal::cuda::sm90
