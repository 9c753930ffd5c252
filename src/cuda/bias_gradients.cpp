#include "cuda/bias_gradients.h"

#include <algorithm>

#include "cuda/support_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kClear{"foveal_clear_bias_sums", "kernels/support/bias_sums.cuh",
                                "support::ClearBiasSums"};
constexpr KernelTemplate kFinish{"foveal_finish_bias_gradient", kClear.header, "support::FinishBiasGradient"};

bool needs_sums(const core::OutputGrid& gradient) {
  return gradient.given && gradient.shape.keys > 1 && gradient.shape.size() > 0;
}

/// Chains along the axes that some bias is broadcast over: as few as still fill the GPU, since each has
/// partial sums of its own.
std::optional<Chains> choose_chains(const core::BackwardProblem& problem, const DeviceInfo& device,
                                    int tile_keys) {
  const rules::Sequences& sequences = problem.sequences;
  if (!problem.deterministic || sequences.batch_size == 0 || problem.query_heads == 0) return std::nullopt;
  const Chains all{sequences.batch_size / sequences.inner_size, sequences.inner_size, problem.key_heads};
  std::optional<Chains> chains;
  int tiles = 1;
  for (const core::OutputGrid& gradient : problem.grad_bias) {
    if (!needs_sums(gradient)) continue;
    chains = chains.value_or(all);
    if (gradient.shape.outer == 1) chains->outer = 1;
    if (gradient.shape.inner == 1) chains->inner = 1;
    if (gradient.shape.heads == 1) chains->heads = 1;
    tiles = ceil_div(gradient.shape.keys, tile_keys);
  }
  if (!chains) return chains;
  for (int Chains::* axis : {&Chains::heads, &Chains::inner, &Chains::outer}) {
    const i64 shortfall = ceil_div<i64>(device.multiprocessors, i64{chains->count()} * tiles);
    (*chains).*axis = static_cast<int>(lesser<i64>((*chains).*axis * shortfall, all.*axis));
  }
  return chains;
}

}  // namespace

PlannedBiasSums::PlannedBiasSums(LaunchPlan& plan, const core::BackwardProblem& problem,
                                 const DeviceInfo& device, int tile_keys)
    : chains_(choose_chains(problem, device, tile_keys)) {
  for (std::size_t i = 0; i < sums_.size(); ++i) {
    if (!needs_sums(problem.grad_bias[i])) continue;
    BiasSums& sums = sums_[i];
    sums.shape = problem.grad_bias[i].shape;
    if (chains_) {
      if (sums.shape.heads == 1) sums.heads_together = problem.group_size();
      sums.shape.outer = greater(sums.shape.outer, chains_->outer);
      sums.shape.inner = greater(sums.shape.inner, chains_->inner);
      sums.shape.heads = greater(sums.shape.heads, chains_->heads);
    }
    addresses_[i] = plan.reserve(sums.shape.size() * sizeof(float));
    launch_support(plan, kClear, {}, blocks_for(ceil_div<i64>(sums.shape.size(), 4)),
                   [*this, i](void* workspace) { return in(workspace, static_cast<int>(i)); });
  }
}

std::optional<rules::GridShape> PlannedBiasSums::shape(int bias) const {
  return addresses_[bias].in_workspace ? std::optional(sums_[bias].shape) : std::nullopt;
}

BiasSums PlannedBiasSums::in(void* workspace, int bias) const {
  BiasSums sums = sums_[bias];
  sums.data = addresses_[bias].in<float>(workspace);
  return sums;
}

void PlannedBiasSums::finish(LaunchPlan& plan, const core::BackwardProblem& problem, Address state) const {
  for (int i = 0; i < 2; ++i) {
    if (needs_sums(problem.grad_bias[i]))
      finish_bias_gradient(plan, problem.grad_bias[i], sums_[i], addresses_[i], state);
  }
}

void finish_bias_gradient(LaunchPlan& plan, const core::OutputGrid& gradient, const BiasSums& layout,
                          Address sums, Address state) {
  launch_support(plan, kFinish, KernelConfig().type("Result", gradient.dtype),
                 blocks_for(gradient.shape.size()), [=](void* workspace) {
                   return support::FinishBiasGradientParams{
                       {sums.in<float>(workspace), layout.shape, layout.heads_together},
                       grid_of(gradient),
                       gradient.shape,
                       state.in<ScheduleState>(workspace)};
                 });
}

bool needs_row_sums(const core::BackwardProblem& problem) {
  return problem.sinks.given() &&
         std::ranges::any_of(problem.grad_bias, [](const core::OutputGrid& gradient) {
           return gradient.given && gradient.shape.keys == 1;
         });
}

}  // namespace foveal::cuda
