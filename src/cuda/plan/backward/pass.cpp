#include "cuda/plan/backward/pass.h"

#include <bit>

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kPreprocess{"foveal_preprocess", "kernels/passes/preprocess.cuh",
                                     "passes::Preprocess"};
constexpr KernelTemplate kPostprocessDq{"foveal_postprocess_dq", "kernels/passes/postprocess_dq.cuh",
                                        "passes::PostprocessDq"};
constexpr KernelTemplate kMergeRowSums{"foveal_merge_row_sums", "kernels/passes/merge_row_sums.cuh",
                                       "passes::MergeRowSums"};
constexpr KernelTemplate kRowGradient{"foveal_row_gradient", "kernels/passes/row_gradient.cuh",
                                      "passes::RowGradient"};

}  // namespace

BackwardPass::BackwardPass(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                           const TileShape& shape, AtomicSums sums)
    : plan_(plan),
      problem_(problem),
      tile_queries_(shape.queries),
      tensors_(plan, problem),
      workspace_{reserve_records(plan, problem, tile_queries_, sums.grad_q),
                 sums.grad_bias ? PlannedBiasSums(plan, problem, device, shape.keys) : PlannedBiasSums(),
                 {plan, problem}} {
  if (needs_row_sums(problem))
    workspace_.row_sums = plan.reserve(workspace_.records.count * tile_queries_ * sizeof(float));
}

void BackwardPass::preprocess(std::optional<int> preprocessed_groups, const Cleared& cleared) {
  const i64 records = workspace_.records.count;
  if (preprocessed_groups) {
    const i64 groups = i64{problem_.sequences.batch_size} * problem_.key_heads;
    workspace_.fused_passes = {plan_.reserve(groups * sizeof(FusedPassState::Group)),
                               plan_.reserve(sizeof(int)), plan_.reserve(records * sizeof(int)),
                               *preprocessed_groups};
  }
  KernelConfig config;
  config.type("Element", problem_.q.dtype)
      .type("Out", problem_.out.dtype)
      .number("kValueSize", static_cast<int>(std::bit_ceil(greater<u32>(problem_.value_size, 32))))
      .flag("kDropout", problem_.has(Features::dropout))
      .number("kTileQueries", tile_queries_)
      .number("kGradQSums", GradQSums::in_record(problem_.head_size));
  launch_pass(
      plan_, kPreprocess, config, records,
      [=, attention = attention_of(problem_), arrays = workspace_, tensors = tensors_](void* workspace) {
        return passes::PreprocessParams{
            attention, arrays.in(workspace), tensors.term_sources(workspace),
            !tensors.out.address.in_workspace && !tensors.grad_out.address.in_workspace,
            cleared.in(workspace)};
      });
}

void BackwardPass::describe_row_sums(KernelConfig& config, bool chosen) const {
  config.number("kTermsQueries", tile_queries_)
      .flag("kSumsRows", chosen && needs_row_sums(problem_))
      .flag("kCorrectsDelta", chosen && problem_.corrects_delta());
}

void BackwardPass::reserve_row_sums(const PlannedSchedule& schedule) {
  if (sums_along_rows(problem_))
    workspace_.partial_row_sums =
        plan_.reserve(sizeof(OneRowSums) * schedule.most_parts() * schedule.part_rows);
}

void BackwardPass::merge_row_sums(const PlannedSchedule& schedule) const {
  if (!sums_along_rows(problem_)) return;
  KernelConfig config;
  describe_row_sums(config, true);
  plan_.launch(config.instantiate(kMergeRowSums, passes::kThreads),
               {schedule.most_parts(), schedule.part_rows},
               [=, attention = attention_of(problem_), arrays = workspace_,
                grad_lse = tensors_.grad_lse](void* workspace) {
                 const Schedule placed = schedule.in(workspace);
                 return passes::MergeRowSumsParams{attention, arrays.in(workspace), grad_lse,
                                                   placed.regular.given() ? nullptr : placed.state,
                                                   placed.splitting.works};
               });
}

void BackwardPass::finish(const Findings& findings) const {
  const Address state = findings.state;
  if (workspace_.records.grad_q_sums.in_workspace) postprocess_dq();
  workspace_.bias_sums.finish(plan_, problem_, state);
  workspace_.captured_sums.finish(plan_, problem_, state);
  for (const core::OutputBroadcast& gradient : problem_.grad_bias) {
    if (gradient.given && gradient.shape.keys == 1) sum_row_gradient(gradient, false, state);
  }
  if (problem_.grad_sinks.given) sum_row_gradient(problem_.grad_sinks, true, state);

  // Either side's index values can spoil both sides' gradients.
  if (problem_.sequences.ragged() || findings.faults.in_workspace) {
    fill_query_padding(plan_, problem_, findings, tensors_.grad_q.target());
    fill_key_padding(plan_, problem_, findings, tensors_.grad_k.target(), tensors_.grad_v.target());
  }
  tensors_.deliver(plan_);
}

void BackwardPass::postprocess_dq() const {
  const int in_record = GradQSums::in_record(problem_.head_size);
  KernelConfig config;
  config.type("Result", problem_.grad_q.dtype)
      .number("kTileQueries", tile_queries_)
      .number("kGradQSums", in_record);
  launch_pass(plan_, kPostprocessDq, config, workspace_.records.count * in_record,
              [attention = attention_of(problem_), arrays = workspace_,
               grad_q = tensors_.grad_q.target()](void* workspace) {
                return passes::PostprocessDqParams{attention, arrays.in(workspace), grad_q.in(workspace)};
              });
}

void BackwardPass::sum_row_gradient(const core::OutputBroadcast& gradient, bool of_sinks,
                                    Address state) const {
  // An element that belongs to one query sums few rows.
  const int threads = gradient.shape.queries > 1 ? 32 : 1024;
  KernelConfig config;
  config.type("Result", gradient.dtype).number("kTileQueries", tile_queries_).number("kThreads", threads);
  plan_.launch(config.instantiate(kRowGradient, threads),
               {.blocks = gradient.shape.size(), .threads = threads},
               [=, attention = attention_of(problem_), arrays = workspace_, grad_lse = tensors_.grad_lse,
                has_function = problem_.has(Features::score_function)](void* workspace) {
                 return passes::RowGradientParams{.attention = attention,
                                                  .workspace = arrays.in(workspace),
                                                  .grad_lse = grad_lse,
                                                  .of_sinks = of_sinks,
                                                  .has_score_function = has_function,
                                                  .gradient = broadcast_tensor(gradient),
                                                  .shape = gradient.shape,
                                                  .state = state.in<ScheduleState>(workspace)};
               });
}

}  // namespace foveal::cuda
