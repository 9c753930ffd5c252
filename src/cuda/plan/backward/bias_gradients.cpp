#include "cuda/plan/backward/bias_gradients.h"

#include <algorithm>

#include "cuda/plan/pass_launch.h"
#include "cuda/plan/sum_types.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kFinish{"foveal_finish_bias_gradient", "kernels/passes/finish_bias_gradient.cuh",
                                 "passes::FinishBiasGradient"};

bool needs_sums(const core::OutputBroadcast& gradient) {
  return gradient.given && gradient.shape.keys > 1 && gradient.shape.size() > 0;
}

/// ReductionGroups along the axes that some bias is broadcast over: as few as still fill the GPU, since each
/// has partial sums of its own.
std::optional<ReductionGroups> choose_reduction_groups(const core::BackwardProblem& problem,
                                                       const DeviceInfo& device, int tile_keys) {
  const rules::Sequences& sequences = problem.sequences;
  if (!problem.has(Features::deterministic) || sequences.batch_size == 0 || problem.query_heads == 0)
    return std::nullopt;
  const ReductionGroups all{sequences.batch_size / sequences.inner_size, sequences.inner_size,
                            problem.key_heads};
  std::optional<ReductionGroups> reduction_groups;
  int tiles = 1;
  for (const core::OutputBroadcast& gradient : problem.grad_bias) {
    if (!needs_sums(gradient)) continue;
    reduction_groups = reduction_groups.value_or(all);
    if (gradient.shape.outer == 1) reduction_groups->outer = 1;
    if (gradient.shape.inner == 1) reduction_groups->inner = 1;
    if (gradient.shape.heads == 1) reduction_groups->heads = 1;
    tiles = ceil_div(gradient.shape.keys, tile_keys);
  }
  if (!reduction_groups) return reduction_groups;
  for (int ReductionGroups::* axis :
       {&ReductionGroups::heads, &ReductionGroups::inner, &ReductionGroups::outer}) {
    const i64 shortfall = ceil_div<i64>(device.sm_count, i64{reduction_groups->count()} * tiles);
    (*reduction_groups).*axis =
        static_cast<int>(lesser<i64>((*reduction_groups).*axis * shortfall, all.*axis));
  }
  return reduction_groups;
}

}  // namespace

PlannedBiasSums::PlannedBiasSums(LaunchPlan& plan, const core::BackwardProblem& problem,
                                 const DeviceInfo& device, int tile_keys)
    : reduction_groups_(choose_reduction_groups(problem, device, tile_keys)) {
  for (std::size_t i = 0; i < sums_.size(); ++i) {
    if (!needs_sums(problem.grad_bias[i])) continue;
    BiasSums& sums = sums_[i];
    sums.shape = problem.grad_bias[i].shape;
    if (reduction_groups_) {
      if (sums.shape.heads == 1) sums.heads_together = problem.group_size();
      sums.shape.outer = greater(sums.shape.outer, reduction_groups_->outer);
      sums.shape.inner = greater(sums.shape.inner, reduction_groups_->inner);
      sums.shape.heads = greater(sums.shape.heads, reduction_groups_->heads);
    }
    // Hopper adds four at once.
    sums.shape.keys = round_up(sums.shape.keys, 4);
    addresses_[i] =
        reserve_zeros(plan, sums.shape.size() * core::size_of(bias_sum_dtype(problem, sums.shape)));
  }
}

std::optional<rules::BroadcastShape> PlannedBiasSums::shape(int bias) const {
  return addresses_[bias].in_workspace ? std::optional(sums_[bias].shape) : std::nullopt;
}

BiasSums PlannedBiasSums::in(void* workspace, int bias) const {
  BiasSums sums = sums_[bias];
  sums.data = addresses_[bias].in(workspace);
  return sums;
}

void PlannedBiasSums::finish(LaunchPlan& plan, const core::BackwardProblem& problem, Address state) const {
  for (int i = 0; i < 2; ++i) {
    if (addresses_[i].in_workspace)
      finish_bias_gradient(plan, problem.grad_bias[i], sums_[i], addresses_[i],
                           bias_sum_dtype(problem, sums_[i].shape), state);
  }
}

void finish_bias_gradient(LaunchPlan& plan, const core::OutputBroadcast& gradient, const BiasSums& layout,
                          Address sums, DType sum_dtype, Address state) {
  rules::BroadcastShape threads = gradient.shape;
  threads.keys = ceil_div(threads.keys, passes::FinishBiasGradientParams::kKeys);
  launch_pass(plan, kFinish, KernelConfig().type("Result", gradient.dtype).type("Sum", sum_type(sum_dtype)),
              blocks_for(threads.size()), [=](void* workspace) {
                return passes::FinishBiasGradientParams{
                    {sums.in(workspace), layout.shape, layout.heads_together},
                    broadcast_tensor(gradient),
                    gradient.shape,
                    state.in<ScheduleState>(workspace)};
              });
}

bool sums_bias_over_batch(const core::BackwardProblem& problem) {
  return std::ranges::any_of(problem.grad_bias, [&](const core::OutputBroadcast& gradient) {
    const rules::BroadcastShape& shape = gradient.shape;
    return needs_sums(gradient) && shape.queries > 1 && shape.heads > 1 &&
           shape.outer * shape.inner < problem.sequences.batch_size;
  });
}

bool needs_row_sums(const core::BackwardProblem& problem) {
  return problem.has(Features::sinks | Features::score_function) &&
         std::ranges::any_of(problem.grad_bias, [](const core::OutputBroadcast& gradient) {
           return gradient.given && gradient.shape.keys == 1;
         });
}

}  // namespace foveal::cuda
