#include <cmath>
#include <optional>

#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/wide/family.h"
#include "cuda/families/sm90/wide/tiling.h"
#include "cuda/plan/key_indices.h"
#include "cuda/plan/split_tiles.h"
#include "kernels/families/sm90/wide/params.h"

namespace foveal::cuda::sm90::wide {
namespace {

constexpr const char* kHeader = "kernels/families/sm90/wide/backward.cuh";
/// By Gradient.
constexpr std::array<KernelTemplate, 3> kKernels{
    {{"foveal_wide_backward_dq", kHeader, "sm90::wide::Backward"},
     {"foveal_wide_backward_dk", kHeader, "sm90::wide::Backward"},
     {"foveal_wide_backward_dv", kHeader, "sm90::wide::Backward"}}};

/// The power of two in the scale, within limits that keep P divided by it inside fp16's range.
float power_in(float scale) {
  int exponent = 0;
  std::frexp(scale, &exponent);
  return std::ldexp(1.0F, clamped(exponent, -8, 0));
}

class BackwardPlanner {
 public:
  BackwardPlanner(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device)
      : plan_(plan),
        problem_(problem),
        device_(device),
        q_(stage_queries(plan, problem, Reader::threads)),
        keys_(stage_keys_and_values(plan, problem, Reader::threads)),
        of_keys_(choose_backward_tiling(problem, Gradient::k)),
        pass_(plan, problem, device, of_keys_) {}

  void plan_kernels() {
    const StagedBackward& tensors = pass_.tensors();
    if (problem_.has(Features::key_indices)) key_sums_.emplace(plan_, problem_, device_, tensors);
    pass_.preprocess();
    // A tile of named keys has no room for parts.
    launch(Gradient::q, tensors.grad_q.target(), {.splits = !key_sums_});
    if (key_sums_) {
      key_sums_->deliver(plan_, tensors);
      return pass_.finish(key_sums_->findings());
    }
    launch(Gradient::v, tensors.grad_v.target(), {});
    pass_.finish({launch(Gradient::k, tensors.grad_k.target(),
                         {.reduction_groups = pass_.workspace().bias_sums.reduction_groups()})});
  }

 private:
  /// Returns the schedule's state.
  Address launch(Gradient gradient, const DeviceTensor& result, const ScheduleLimits& limits) {
    const WideTiling tiling = choose_backward_tiling(problem_, gradient);
    const AttentionKernel kernel(plan_, problem_, device_, tiling, limits);
    const PlannedBiasSums& sums = pass_.workspace().bias_sums;
    const auto summed = [&](int bias) { return gradient == Gradient::k ? sums.shape(bias) : std::nullopt; };
    KernelConfig config =
        kernel.config(problem_, result.dtype, {summed(0), summed(1)},
                      gradient == Gradient::k ? pass_.workspace().captured_sums.learned() : 0);
    tiling.describe(config, problem_);
    pass_.describe_row_sums(config, gradient == Gradient::q);
    if (gradient == Gradient::q) pass_.reserve_row_sums(kernel.schedule());
    config.flag("kGradV", gradient == Gradient::v)
        .flag("kHoldsValues", tiling.holds_values)
        .flag("kSumsGradV", key_sums_ && problem_.may_sum_grad_v);

    const SplitResults results(plan_, kernel.schedule(), result, {});
    const Findings findings = key_sums_ ? key_sums_->findings() : Findings{};
    const float power = power_in(problem_.score.scale);
    kernel.launch(plan_, kKernels[static_cast<int>(gradient)], config,
                  {q_, keys_[0], keys_[1], {}, tiling.gathers},
                  [=, q = q_, keys = keys_, key_sums = key_sums_, tensors = pass_.tensors(),
                   arrays = pass_.workspace(), scale = problem_.score.scale](void* workspace) {
                    return foveal::sm90::wide::BackwardParams{
                        {.grad_out = tile_source(tensors.grad_out, tiling.queries, workspace),
                         .workspace = arrays.in(workspace)},
                        key_sums ? key_sums->in(workspace) : KeyGradients{},
                        q.in(workspace),
                        keys[0].in(workspace),
                        keys[1].in(workspace),
                        tensors.grad_out.in(workspace),
                        tensors.grad_lse,
                        results.whole(workspace).out,
                        results.parts(workspace).out,
                        {findings.state.in<ScheduleState>(workspace), findings.faults.in<int>(workspace)},
                        scale / power,
                        power};
                  });
    results.merge(plan_, kernel.schedule());
    if (gradient == Gradient::q) pass_.merge_row_sums(kernel.schedule());
    return kernel.schedule().state;
  }

  LaunchPlan& plan_;
  const core::BackwardProblem& problem_;
  const DeviceInfo& device_;
  DeviceTensor q_;
  std::array<DeviceTensor, 2> keys_;
  WideTiling of_keys_;
  BackwardPass pass_;
  std::optional<KeySums> key_sums_;
};

}  // namespace

void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device) {
  BackwardPlanner(plan, problem, device).plan_kernels();
}

}  // namespace foveal::cuda::sm90::wide
