#include "cuda/padding.h"
#include "cuda/sm90/attention_kernel.h"
#include "cuda/sm90/backend.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kForward{"foveal_forward", "kernels/sm90/forward.cuh", "sm90::Forward"};

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, const DeviceInfo& device) {
  auto plan = std::make_unique<LaunchPlan>(device.index);
  const Inputs inputs = stage_inputs(*plan, problem);
  const StagedOutput out(*plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));
  const Rows lse = scalar_rows(problem.lse);
  const Rows stats = scalar_rows(problem.stats);

  const ForwardTiling tiling = choose_forward_tiling(problem);
  KernelConfig config = attention_config(problem, tiling, problem.out.dtype);
  config.flag("kQueriesInRegisters", tiling.queries_in_registers).flag("kTakesTurns", tiling.takes_turns);
  const AttentionKernel kernel(*plan, problem, device, tiling);
  kernel.launch(*plan, kForward, config, inputs, [=, target = out.target()](void* workspace) {
    return foveal::sm90::ForwardParams{.out = target.in(workspace), .lse = lse, .stats = stats};
  });

  fill_query_padding(*plan, problem, kernel.schedule(), out.target(), lse, stats);
  out.deliver(*plan);
  return plan;
}

}  // namespace foveal::cuda::sm90
