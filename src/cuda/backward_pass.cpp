#include "cuda/backward_pass.h"

#include <bit>

#include "cuda/padding.h"
#include "cuda/support_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kPrepare{"foveal_prepare_backward", "kernels/support/prepare_backward.cuh",
                                  "support::PrepareBackward"};
constexpr KernelTemplate kFinish{"foveal_finish_grad_q", "kernels/support/finish_grad_q.cuh",
                                 "support::FinishGradQ"};
constexpr KernelTemplate kRowGradient{"foveal_row_gradient", "kernels/support/row_gradient.cuh",
                                      "support::RowGradient"};

}  // namespace

BackwardPass::BackwardPass(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                           const TileShape& shape, bool sums_grad_q)
    : plan_(plan),
      problem_(problem),
      tile_queries_(shape.queries),
      tensors_(plan, problem),
      workspace_{reserve_records(plan, problem, tile_queries_, sums_grad_q),
                 {plan, problem, device, shape.keys}} {
  if (needs_row_sums(problem))
    workspace_.row_sums = plan.reserve(workspace_.records.count * tile_queries_ * sizeof(float));
}

void BackwardPass::prepare(std::optional<int> prepared_groups) {
  const i64 records = workspace_.records.count;
  if (prepared_groups) {
    const i64 groups = i64{problem_.sequences.batch_size} * problem_.key_heads;
    workspace_.chores = {plan_.reserve(groups * sizeof(ChoreBoard::Group)), plan_.reserve(sizeof(int)),
                         plan_.reserve(records * sizeof(int)), *prepared_groups};
  }
  KernelConfig config;
  config.type("Element", problem_.q.dtype)
      .type("Out", problem_.out.dtype)
      .number("kValueSize", static_cast<int>(std::bit_ceil(greater<u32>(problem_.value_size, 32))))
      .number("kTileQueries", tile_queries_)
      .number("kGradQSums", GradQSums::in_record(problem_.head_size));
  launch_support(
      plan_, kPrepare, config, records,
      [attention = attention_of(problem_), arrays = workspace_, tensors = tensors_](void* workspace) {
        return support::PrepareBackwardParams{attention, arrays.in(workspace),
                                              tensors.term_sources(workspace)};
      });
}

void BackwardPass::finish(Address state) const {
  if (workspace_.records.grad_q_sums.in_workspace) finish_grad_q();
  workspace_.bias_sums.finish(plan_, problem_, state);
  for (const core::OutputGrid& gradient : problem_.grad_bias) {
    if (gradient.given && gradient.shape.keys == 1) sum_row_gradient(gradient, false, state);
  }
  if (problem_.grad_sinks.given) sum_row_gradient(problem_.grad_sinks, true, state);

  // Either side's index values can spoil both sides' gradients.
  if (problem_.sequences.ragged()) {
    fill_query_padding(plan_, problem_, state, tensors_.grad_q.target());
    fill_key_padding(plan_, problem_, state, tensors_.grad_k.target(), tensors_.grad_v.target());
  }
  tensors_.deliver(plan_);
}

void BackwardPass::finish_grad_q() const {
  const int in_record = GradQSums::in_record(problem_.head_size);
  KernelConfig config;
  config.type("Result", problem_.grad_q.dtype)
      .number("kTileQueries", tile_queries_)
      .number("kGradQSums", in_record);
  launch_support(plan_, kFinish, config, workspace_.records.count * in_record,
                 [attention = attention_of(problem_), arrays = workspace_,
                  grad_q = tensors_.grad_q.target()](void* workspace) {
                   return support::FinishGradQParams{attention, arrays.in(workspace), grad_q.in(workspace)};
                 });
}

void BackwardPass::sum_row_gradient(const core::OutputGrid& gradient, bool of_sinks, Address state) const {
  // An element that belongs to one query sums few rows.
  const int threads = gradient.shape.queries > 1 ? 32 : 1024;
  KernelConfig config;
  config.type("Result", gradient.dtype).number("kTileQueries", tile_queries_).number("kThreads", threads);
  plan_.launch(config.instantiate(kRowGradient, threads),
               {.blocks = gradient.shape.size(), .threads = threads},
               [=, attention = attention_of(problem_), arrays = workspace_,
                grad_lse = tensors_.grad_lse](void* workspace) {
                 return support::RowGradientParams{.attention = attention,
                                                   .workspace = arrays.in(workspace),
                                                   .grad_lse = grad_lse,
                                                   .of_sinks = of_sinks,
                                                   .gradient = grid_of(gradient),
                                                   .shape = gradient.shape,
                                                   .state = state.in<ScheduleState>(workspace)};
               });
}

}  // namespace foveal::cuda
