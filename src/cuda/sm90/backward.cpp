#include "cuda/backward_tensors.h"
#include "cuda/bias_gradients.h"
#include "cuda/evoformer/backend.h"
#include "cuda/padding.h"
#include "cuda/sm90/attention_kernel.h"
#include "cuda/sm90/backend.h"
#include "cuda/split_tiles.h"
#include "cuda/support_launch.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kKeys{"foveal_backward_keys", "kernels/sm90/backward_keys.cuh",
                               "sm90::BackwardKeys"};
constexpr KernelTemplate kValues{"foveal_backward_values", kKeys.header, kKeys.name};
constexpr KernelTemplate kQueries{"foveal_backward_queries", "kernels/sm90/backward_queries.cuh",
                                  "sm90::BackwardQueries"};
constexpr KernelTemplate kFinish{"foveal_finish_grad_q", "kernels/support/finish_grad_q.cuh",
                                 "support::FinishGradQ"};

/// Where the arrays of a BackwardWorkspace will be.
struct PlannedWorkspace {
  PlannedRecords records;
  PlannedBiasSums bias_sums;

  [[nodiscard]] BackwardWorkspace in(void* workspace) const {
    return {records.terms.in(workspace),
            records.grad_q_sums.in<GradQSums>(workspace),
            {bias_sums.in(workspace, 0), bias_sums.in(workspace, 1)}};
  }
};

/// Adds one backward pass to a plan. The constructor stages the tensors, and `plan_kernels` does the rest.
class BackwardPlanner {
 public:
  BackwardPlanner(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device)
      : plan_(plan),
        problem_(problem),
        device_(device),
        tiling_(choose_backward_tiling(problem)),
        inputs_(stage_inputs(plan, problem, stage_queries(plan, problem))),
        tensors_(plan, problem),
        workspace_{prepare_backward(plan, problem, tensors_, tile_queries(), !tiling_.grad_q),
                   {plan, problem, device, tiling_.grad_k.keys}} {}

  void plan_kernels() {
    plan_.note([reason = tiling_.reason] { return reason; });
    plan_row_gradients(plan_, problem_, workspace_.records.terms, tile_queries());

    const PlannedSchedule key_schedule = own_keys(kKeys, tiling_.grad_k, true);
    if (tiling_.grad_v) own_keys(kValues, *tiling_.grad_v, false);
    if (tiling_.grad_q) {
      own_queries(*tiling_.grad_q);
    } else {
      finish_grad_q();
    }
    workspace_.bias_sums.finish(plan_, problem_, key_schedule.state);

    const rules::Sequences& sequences = problem_.sequences;
    if (sequences.queries.ragged() || sequences.keys.packed())
      fill_query_padding(plan_, problem_, key_schedule.state, tensors_.grad_q.target());
    if (sequences.keys.ragged() || sequences.queries.packed())
      fill_key_padding(plan_, problem_, key_schedule.state, tensors_.grad_k.target(),
                       tensors_.grad_v.target());
    tensors_.deliver(plan_);
  }

 private:
  [[nodiscard]] int tile_queries() const { return tiling_.grad_k.queries; }

  /// The kernel for dK and whatever it takes along, or else that for dV alone.
  PlannedSchedule own_keys(const KernelTemplate& kernel, const Tiling& tiling, bool grad_k) {
    const bool grad_v = !grad_k || !tiling_.grad_v;
    const PlannedBiasSums& sums = workspace_.bias_sums;
    KernelConfig config =
        grad_k ? attention_config(problem_, tiling, problem_.grad_k.dtype, {sums.shape(0), sums.shape(1)})
               : attention_config(problem_, tiling, problem_.grad_k.dtype);
    config.flag("kGradQ", !tiling_.grad_q).flag("kGradK", grad_k).flag("kGradV", grad_v);

    const AttentionKernel planned(plan_, problem_, device_, tiling,
                                  {.chains = grad_k ? sums.chains() : std::nullopt});
    const PlannedSchedule& schedule = planned.schedule();
    const std::array partials{
        grad_k ? reserve_partial(plan_, schedule, tensors_.grad_k.target()) : DeviceTensor{},
        grad_v ? reserve_partial(plan_, schedule, tensors_.grad_v.target()) : DeviceTensor{}};
    launch(planned, kernel, config, tiling, partials);
    merge_parts(plan_, problem_.sequences, schedule, partials,
                {tensors_.grad_k.target(), tensors_.grad_v.target()});
    return schedule;
  }

  void own_queries(const Tiling& tiling) {
    KernelConfig config = attention_config(problem_, tiling, problem_.grad_q.dtype);
    config.number("kTermsQueries", tile_queries());
    launch(AttentionKernel(plan_, problem_, device_, tiling), kQueries, config, tiling, {});
  }

  void launch(const AttentionKernel& planned, const KernelTemplate& kernel, const KernelConfig& config,
              const Tiling& tiling, const std::array<DeviceTensor, 2>& partials) {
    const std::array results{tensors_.grad_q.target(), tensors_.grad_k.target(), tensors_.grad_v.target()};
    planned.launch(
        plan_, kernel, config, inputs_,
        [results, partials, tiling, grad_out = tensors_.grad_out, arrays = workspace_](void* workspace) {
          return foveal::sm90::BackwardParams{.grad_out = tile_source(grad_out, tiling.queries, workspace),
                                              .workspace = arrays.in(workspace),
                                              .grad_q = results[0].in(workspace),
                                              .grad_k = results[1].in(workspace),
                                              .grad_v = results[2].in(workspace),
                                              .partial_k = partials[0].in(workspace),
                                              .partial_v = partials[1].in(workspace)};
        });
  }

  void finish_grad_q() {
    KernelConfig config;
    config.type("Result", problem_.grad_q.dtype).number("kTileQueries", tile_queries());
    launch_support(plan_, kFinish, config, workspace_.records.count,
                   [attention = attention_of(problem_), arrays = workspace_,
                    grad_q = tensors_.grad_q.target()](void* workspace) {
                     return support::FinishGradQParams{attention, arrays.in(workspace), grad_q.in(workspace)};
                   });
  }

  LaunchPlan& plan_;
  const core::BackwardProblem& problem_;
  const DeviceInfo& device_;
  BackwardTiling tiling_;
  Inputs inputs_;
  StagedBackward tensors_;
  PlannedWorkspace workspace_;
};

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, const DeviceInfo& device) {
  if (const auto roles = evoformer::bias_roles(problem)) return evoformer::make_plan(problem, *roles, device);
  auto plan = std::make_unique<LaunchPlan>(device.index);
  BackwardPlanner(*plan, problem, device).plan_kernels();
  return plan;
}

}  // namespace foveal::cuda::sm90
