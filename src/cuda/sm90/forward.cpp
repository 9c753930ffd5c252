#include "cuda/evoformer/backend.h"
#include "cuda/forward_pass.h"
#include "cuda/sm90/attention_kernel.h"
#include "cuda/sm90/backend.h"
#include "cuda/sm90/forward_tiling.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kForward{"foveal_forward", "kernels/sm90/forward.cuh", "sm90::Forward"};

const char* forward_obstacle(const core::Problem& problem) {
  if (core::size_of(problem.k.dtype) != 2) return "it takes only 16-bit keys";
  if (problem.pages.given() && problem.pages.pool_pages == 0) return "the pool is empty";
  if (problem.pages.page_size % 8 != 0) return "the page size is not a multiple of 8";
  if (problem.pages.given() && problem.sequences.keys.starts.given())
    return "starts_k shifts keys within their pages";
  return nullptr;
}

Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const DeviceTensor& q, const DeviceTensor& out, int fewest_queries) {
  const Inputs inputs = stage_inputs(plan, problem, q);
  const ForwardTiling tiling = choose_forward_tiling(problem, device);
  const AttentionKernel kernel(plan, problem, device, tiling, {.fewest_rows = fewest_queries});
  KernelConfig config = kernel.config(problem, problem.out.dtype);
  config.number("kStreamedStages", tiling.streamed_stages)
      .flag("kQueriesInRegisters", tiling.queries_in_registers)
      .flag("kTakesTurns", tiling.takes_turns)
      .flag("kSkipsSteps", tiling.skips_steps)
      .flag("kStagesResult", tiling.stages_result);
  kernel.launch(plan, kForward, config, inputs,
                [out, staged = tiling.stages_result, residual = residual_rows(problem),
                 lse = scalar_rows(problem.lse), stats = scalar_rows(problem.stats)](void* workspace) {
                  foveal::sm90::ForwardParams params{
                      .out = out.in(workspace), .residual = residual, .lse = lse, .stats = stats};
                  if (staged) params.out_tiles = tile_source(out, kWarpRows, workspace);
                  return params;
                });
  return kernel.schedule().state;
}

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, const DeviceInfo& device) {
  if (const auto roles = evoformer::bias_roles(problem)) return evoformer::make_plan(problem, *roles, device);
  auto plan = std::make_unique<LaunchPlan>(device.index);
  plan_forward(*plan, problem, device,
               {.obstacle = forward_obstacle(problem),
                .reader = Reader::copy_engine,
                .outruns_memory = true,
                .launch = launch_forward});
  return plan;
}

}  // namespace foveal::cuda::sm90
