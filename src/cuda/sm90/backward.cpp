#include "cuda/padding.h"
#include "cuda/sm90/attention_kernel.h"
#include "cuda/sm90/backend.h"
#include "cuda/sm90/tensor_map.h"
#include "cuda/tune.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kPrepare{"foveal_prepare_backward", "kernels/support/prepare_backward.cuh",
                                  "support::PrepareBackward"};
constexpr KernelTemplate kKeys{"foveal_backward_keys", "kernels/sm90/backward_keys.cuh", "sm90::BackwardKeys"};
constexpr KernelTemplate kValues{"foveal_backward_values", kKeys.header, kKeys.name};
constexpr KernelTemplate kQueries{"foveal_backward_queries", "kernels/sm90/backward_queries.cuh",
                                  "sm90::BackwardQueries"};
constexpr KernelTemplate kFinish{"foveal_finish_grad_q", "kernels/support/finish_grad_q.cuh",
                                 "support::FinishGradQ"};

/// Everything that the kernels of one backward pass read and write.
struct Operands {
  Attention attention;
  Inputs inputs;
  DeviceTensor out;
  DeviceTensor grad_out;
  StagedOutput grad_q;
  StagedOutput grad_k;
  StagedOutput grad_v;
  /// The workspace has one record for each head of each query tile.
  i64 records;
  Address terms;
  Address grad_q_sums;

  [[nodiscard]] BackwardWorkspace records_in(void* workspace) const {
    return {terms.in(workspace), grad_q_sums.in<GradQSums>(workspace)};
  }
};

Operands stage_operands(LaunchPlan& plan, const core::BackwardProblem& problem, const BackwardTiling& tiling) {
  const support::Extent queries = query_extent(problem);
  const support::Extent keys = key_extent(problem);
  const i64 records = QueryTiles{tiling.grad_k.queries}.count(problem.sequences) * problem.query_heads;
  check_count(records);
  return {
      .attention = attention_of(problem),
      .inputs = stage_inputs(plan, problem),
      .out = stage_input(plan, "out", device_tensor(problem.out, queries, problem.value_size), problem.out.dtype),
      .grad_out = stage_input(plan, "grad_out", device_tensor(problem.grad_out, queries, problem.value_size),
                              problem.q.dtype),
      .grad_q = {plan, "grad_q", device_tensor(problem.grad_q, queries, problem.head_size)},
      .grad_k = {plan, "grad_k", device_tensor(problem.grad_k, keys, problem.head_size)},
      .grad_v = {plan, "grad_v", device_tensor(problem.grad_v, keys, problem.value_size)},
      .records = records,
      .terms = plan.reserve(records * query_terms_bytes(tiling.grad_k.queries)),
      .grad_q_sums = tiling.grad_q ? Address{} : plan.reserve(records * sizeof(GradQSums))};
}

void prepare(LaunchPlan& plan, const core::BackwardProblem& problem, const Operands& operands, int tile_queries) {
  KernelConfig config;
  config.type("Element", problem.q.dtype)
      .type("Out", problem.out.dtype)
      .number("kValueSize", round_up(problem.value_size, 64))
      .number("kTileQueries", tile_queries);
  plan.launch(config.instantiate(kPrepare, support::kThreads), {operands.records, support::kThreads},
              [=, lse = scalar_rows(problem.lse), stats = scalar_rows(problem.stats),
               grad_lse = scalar_rows(problem.grad_lse)](void* workspace) {
                return support::PrepareBackwardParams{.attention = operands.attention,
                                                      .workspace = operands.records_in(workspace),
                                                      .out = operands.out.in(workspace),
                                                      .grad_out = operands.grad_out.in(workspace),
                                                      .lse = lse,
                                                      .stats = stats,
                                                      .grad_lse = grad_lse};
              });
}

void finish_grad_q(LaunchPlan& plan, const Operands& operands, int tile_queries) {
  KernelConfig config;
  config.type("Result", operands.grad_q.target().dtype).number("kTileQueries", tile_queries);
  plan.launch(config.instantiate(kFinish, support::kThreads), {operands.records, support::kThreads},
              [=](void* workspace) {
                return support::FinishGradQParams{operands.attention, operands.records_in(workspace),
                                                  operands.grad_q.target().in(workspace)};
              });
}

auto params_for(const Operands& operands, const Tiling& tiling) {
  return [=](void* workspace) {
    return foveal::sm90::BackwardParams{.q = tile_source(operands.inputs.q, tiling.queries, workspace),
                                        .k = tile_source(operands.inputs.k, tiling.keys, workspace),
                                        .v = tile_source(operands.inputs.v, tiling.keys, workspace),
                                        .grad_out = tile_source(operands.grad_out, tiling.queries, workspace),
                                        .attention = operands.attention,
                                        .workspace = operands.records_in(workspace),
                                        .grad_q = operands.grad_q.target().in(workspace),
                                        .grad_k = operands.grad_k.target().in(workspace),
                                        .grad_v = operands.grad_v.target().in(workspace)};
  };
}

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, const DeviceInfo& device) {
  auto plan = std::make_unique<LaunchPlan>(device.index);
  const BackwardTiling tiling = choose_backward_tiling(problem);
  plan->note([reason = tiling.reason] { return reason; });
  const Operands operands = stage_operands(*plan, problem, tiling);
  const int tile_queries = tiling.grad_k.queries;
  prepare(*plan, problem, operands, tile_queries);

  const auto launch = [&](const KernelTemplate& kernel, const Tiling& shape, const KernelConfig& config) {
    return launch_persistent(*plan, problem, device, kernel, config, shape, params_for(operands, shape));
  };
  const auto config_for = [&](const Tiling& shape) { return attention_config(problem, shape, problem.grad_q.dtype).number("kOrder", tune("T_ORDER", 0)); };
  const PlannedSchedule key_schedule = launch(
      kKeys, tiling.grad_k,
      config_for(tiling.grad_k).flag("kGradQ", !tiling.grad_q).flag("kGradK", true).flag("kGradV", !tiling.grad_v));
  if (tiling.grad_v) {
    launch(kValues, *tiling.grad_v,
           config_for(*tiling.grad_v).flag("kGradQ", false).flag("kGradK", false).flag("kGradV", true));
  }
  if (tiling.grad_q) {
    launch(kQueries, *tiling.grad_q, config_for(*tiling.grad_q).number("kTermsQueries", tile_queries));
  } else {
    finish_grad_q(*plan, operands, tile_queries);
  }

  fill_query_padding(*plan, problem.sequences, operands.grad_q.target());
  fill_key_padding(*plan, problem.sequences, operands.grad_k.target(), operands.grad_v.target(), key_schedule);
  for (const StagedOutput& gradient : {operands.grad_q, operands.grad_k, operands.grad_v}) gradient.deliver(*plan);
  return plan;
}

}  // namespace foveal::cuda::sm90
