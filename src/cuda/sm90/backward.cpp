#include "cuda/bias_gradients.h"
#include "cuda/padding.h"
#include "cuda/sm90/attention_kernel.h"
#include "cuda/sm90/backend.h"
#include "cuda/split_tiles.h"
#include "cuda/support_launch.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kPrepare{"foveal_prepare_backward", "kernels/support/prepare_backward.cuh",
                                  "support::PrepareBackward"};
constexpr KernelTemplate kKeys{"foveal_backward_keys", "kernels/sm90/backward_keys.cuh",
                               "sm90::BackwardKeys"};
constexpr KernelTemplate kValues{"foveal_backward_values", kKeys.header, kKeys.name};
constexpr KernelTemplate kQueries{"foveal_backward_queries", "kernels/sm90/backward_queries.cuh",
                                  "sm90::BackwardQueries"};
constexpr KernelTemplate kFinish{"foveal_finish_grad_q", "kernels/support/finish_grad_q.cuh",
                                 "support::FinishGradQ"};

/// Where the arrays of a BackwardWorkspace will be.
struct PlannedWorkspace {
  /// One for each head of each query tile.
  i64 records;
  Address terms;
  Address grad_q_sums;
  PlannedBiasSums bias_sums;

  [[nodiscard]] BackwardWorkspace in(void* workspace) const {
    return {terms.in(workspace),
            grad_q_sums.in<GradQSums>(workspace),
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
        out_(stage_input(plan, "out", like_out(problem.out), problem.out.dtype, Reader::threads)),
        grad_out_(
            stage_input(plan, "grad_out", like_out(problem.grad_out), problem.q.dtype, Reader::threads)),
        grad_q_(plan, "grad_q", device_tensor(problem.grad_q, query_extent(problem), problem.head_size)),
        grad_k_(plan, "grad_k", device_tensor(problem.grad_k, key_extent(problem), problem.head_size)),
        grad_v_(plan, "grad_v", device_tensor(problem.grad_v, key_extent(problem), problem.value_size)),
        workspace_(reserve_workspace()) {}

  void plan_kernels() {
    plan_.note([reason = tiling_.reason] { return reason; });
    prepare();
    plan_row_gradients(plan_, problem_, workspace_.terms, tile_queries());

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
      fill_query_padding(plan_, problem_, key_schedule.state, grad_q_.target());
    if (sequences.keys.ragged() || sequences.queries.packed())
      fill_key_padding(plan_, problem_, key_schedule.state, grad_k_.target(), grad_v_.target());
    for (const StagedOutput* gradient : {&grad_q_, &grad_k_, &grad_v_}) gradient->deliver(plan_);
  }

 private:
  [[nodiscard]] int tile_queries() const { return tiling_.grad_k.queries; }

  [[nodiscard]] DeviceTensor like_out(const core::InputRows& rows) const {
    return device_tensor(rows, query_extent(problem_), problem_.value_size);
  }

  [[nodiscard]] PlannedWorkspace reserve_workspace() const {
    const rules::Sequences& sequences = problem_.sequences;
    const i64 records =
        TileNumbers{tile_queries()}.count(sequences.queries, sequences.batch_size) * problem_.query_heads;
    check_count(records);
    return {.records = records,
            .terms = plan_.reserve(records * query_terms_bytes(tile_queries())),
            .grad_q_sums = tiling_.grad_q ? Address{} : plan_.reserve(records * sizeof(GradQSums)),
            .bias_sums = {plan_, problem_, device_, tiling_.grad_k.keys}};
  }

  void prepare() {
    KernelConfig config;
    config.type("Element", problem_.q.dtype)
        .type("Out", problem_.out.dtype)
        .number("kValueSize", round_up(problem_.value_size, 64))
        .number("kTileQueries", tile_queries());
    const support::PrepareBackwardParams fixed{.attention = attention_of(problem_),
                                               .lse = scalar_rows(problem_.lse),
                                               .stats = scalar_rows(problem_.stats),
                                               .grad_lse = scalar_rows(problem_.grad_lse)};
    launch_support(plan_, kPrepare, config, workspace_.records,
                   [fixed, arrays = workspace_, out = out_, grad_out = grad_out_](void* workspace) {
                     support::PrepareBackwardParams params = fixed;
                     params.workspace = arrays.in(workspace);
                     params.out = out.in(workspace);
                     params.grad_out = grad_out.in(workspace);
                     return params;
                   });
  }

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
    const std::array partials{grad_k ? reserve_partial(plan_, schedule, grad_k_.target()) : DeviceTensor{},
                              grad_v ? reserve_partial(plan_, schedule, grad_v_.target()) : DeviceTensor{}};
    launch(planned, kernel, config, tiling, partials);
    merge_parts(plan_, problem_.sequences, schedule, partials, {grad_k_.target(), grad_v_.target()});
    return schedule;
  }

  void own_queries(const Tiling& tiling) {
    KernelConfig config = attention_config(problem_, tiling, problem_.grad_q.dtype);
    config.number("kTermsQueries", tile_queries());
    launch(AttentionKernel(plan_, problem_, device_, tiling), kQueries, config, tiling, {});
  }

  void launch(const AttentionKernel& planned, const KernelTemplate& kernel, const KernelConfig& config,
              const Tiling& tiling, const std::array<DeviceTensor, 2>& partials) {
    const std::array results{grad_q_.target(), grad_k_.target(), grad_v_.target()};
    planned.launch(plan_, kernel, config, inputs_,
                   [results, partials, tiling, grad_out = grad_out_, arrays = workspace_](void* workspace) {
                     return foveal::sm90::BackwardParams{
                         .grad_out = tile_source(grad_out, tiling.queries, workspace),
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
    launch_support(plan_, kFinish, config, workspace_.records,
                   [attention = attention_of(problem_), arrays = workspace_,
                    grad_q = grad_q_.target()](void* workspace) {
                     return support::FinishGradQParams{attention, arrays.in(workspace), grad_q.in(workspace)};
                   });
  }

  LaunchPlan& plan_;
  const core::BackwardProblem& problem_;
  const DeviceInfo& device_;
  BackwardTiling tiling_;
  Inputs inputs_;
  DeviceTensor out_;
  DeviceTensor grad_out_;
  StagedOutput grad_q_;
  StagedOutput grad_k_;
  StagedOutput grad_v_;
  PlannedWorkspace workspace_;
};

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, const DeviceInfo& device) {
  auto plan = std::make_unique<LaunchPlan>(device.index);
  BackwardPlanner(*plan, problem, device).plan_kernels();
  return plan;
}

}  // namespace foveal::cuda::sm90
