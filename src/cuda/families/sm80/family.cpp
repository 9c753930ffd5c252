#include "cuda/families/sm80/family.h"

#include "cuda/families/forward_routing.h"
#include "cuda/families/sm80/tiling.h"
#include "cuda/plan/backward/pass.h"
#include "cuda/plan/split_tiles.h"
#include "kernels/families/sm80/params.h"

namespace foveal::cuda::sm80 {
namespace {

namespace kernels = foveal::sm80;

constexpr KernelTemplate kForward{"foveal_forward", "kernels/families/sm80/forward.cuh", "sm80::Forward"};
constexpr KernelTemplate kKeys{"foveal_backward_dkdv", "kernels/families/sm80/backward_dkdv.cuh",
                               "sm80::BackwardDkDv"};
constexpr KernelTemplate kValues{"foveal_backward_dv", kKeys.header, kKeys.name};
constexpr KernelTemplate kFused{kKeys.entry, "kernels/families/sm80/backward_fused.cuh",
                                "sm80::BackwardFused"};
constexpr KernelTemplate kQueries{"foveal_backward_dq", "kernels/families/sm80/backward_dq.cuh",
                                  "sm80::BackwardDq"};

/// One attention kernel, once the pre-passes that it needs are in the plan.
class AttentionKernel {
 public:
  AttentionKernel(LaunchPlan& plan, const core::Problem& problem, DeviceInfo device, const Tiling& tiling,
                  const ScheduleLimits& limits = {})
      : tiling_(tiling), attention_(plan, problem, tiling) {
    // To the schedule, each resident block is an SM.
    device.sm_count *= tiling.blocks_per_sm;
    schedule_ = plan_schedule(plan, problem, device, tiling, attention_, limits);
  }

  [[nodiscard]] const PlannedSchedule& schedule() const { return schedule_; }

  /// Without mask tables.
  [[nodiscard]] Attention attention() const { return attention_.without_tables(); }

  [[nodiscard]] KernelConfig config(const core::Problem& problem, DType result,
                                    const std::array<BiasUse, 2>& biases = {},
                                    int learned_tensors = 0) const {
    KernelConfig config = mask_config(problem, tiling_);
    add_score_config(config, problem, biases, learned_tensors);
    config.type("Element", problem.element())
        .type("Result", result)
        .flag("kRegular", schedule_.schedule.regular.given())
        .flag("kListed", schedule_.entries.in_workspace)
        .flag("kTf32", problem.allow_tf32 && problem.q.dtype == DType::float32)
        .number("kHeadSize", compiled_size(problem.head_size))
        .number("kValueSize", compiled_size(problem.value_size))
        .number("kStrips", tiling_.strips)
        .number("kWarpsOnStrip", tiling_.warps_on_strip)
        .number("kStages", tiling_.stages)
        .flag("kStagesOwned", tiling_.stages_owned)
        .number("kSharedBytes", tiling_.shared_bytes);
    return config;
  }

  /// `make_params(workspace)` need only fill in the members that its own pass has.
  template <class MakeParams>
  void launch(LaunchPlan& plan, const KernelTemplate& kernel, const KernelConfig& config,
              const std::array<DeviceTensor, 3>& inputs, MakeParams make_params) const {
    plan.note([*this, entry = kernel.entry] { return schedule_.describe(entry, tiling_); });
    plan.launch(config.instantiate(kernel, tiling_.threads(), tiling_.blocks_per_sm),
                {schedule_.blocks, tiling_.threads(), tiling_.shared_bytes},
                [*this, inputs, make_params](void* workspace) {
                  auto params = make_params(workspace);
                  params.attention = attention_.in(workspace);
                  params.schedule = schedule_.in(workspace);
                  params.q = inputs[0].in(workspace);
                  params.k = inputs[1].in(workspace);
                  params.v = inputs[2].in(workspace);
                  return params;
                });
  }

 private:
  Tiling tiling_;
  PlannedAttention attention_;
  PlannedSchedule schedule_;
};

Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const ForwardTask& task) {
  const auto [k, v] =
      task.piece_bytes > 0 ? keys_and_values(problem) : stage_keys_and_values(plan, problem, Reader::threads);
  const AttentionKernel kernel(plan, problem, device, choose_forward_tiling(problem, device),
                               {.fewest_rows = task.fewest_queries, .splits = can_split_keys(problem)});
  KernelConfig config = kernel.config(problem, problem.out.dtype);
  task.describe_cache(config, problem);
  config.flag("kSplits", true).flag("kTokenScales", problem.has(Features::token_scales));
  const SplitResults results(plan, kernel.schedule(), forward_result(problem, task.out));
  const Rows k_scales = scalar_rows(problem.k_token_scales);
  const Rows v_scales = scalar_rows(problem.v_token_scales);
  kernel.launch(plan, kForward, config, {task.q, k, v}, [results, k_scales, v_scales](void* workspace) {
    return kernels::ForwardParams{.results = results.whole(workspace),
                                  .parts = results.parts(workspace),
                                  .k_scales = k_scales,
                                  .v_scales = v_scales};
  });
  results.merge(plan, kernel.schedule(), kernel.attention());
  return kernel.schedule().state;
}

class BackwardPlanner {
 public:
  BackwardPlanner(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device)
      : plan_(plan),
        problem_(problem),
        device_(device),
        tiling_(choose_backward_tiling(problem, device)),
        q_(stage_queries(plan, problem, Reader::threads)),
        keys_(stage_keys_and_values(plan, problem, Reader::threads)),
        pass_(plan, problem, device, tiling_.keys, {.grad_q = !tiling_.queries}) {}

  void plan_kernels() {
    pass_.preprocess();
    // dQ comes first, since its kernel may correct delta.
    if (const std::optional<Tiling>& tiling = tiling_.queries)
      for_each_slice(problem_.head_size, [&](Interval channels) { own_queries(*tiling, channels); });
    if (!tiling_.queries || holds_both_gradients(problem_)) {
      own_keys({0, problem_.head_size}, {0, problem_.value_size});
    } else {
      for_each_slice(problem_.head_size, [&](Interval channels) { own_keys(channels, {}); });
      for_each_slice(problem_.value_size, [&](Interval channels) { own_keys({}, channels); });
    }
    pass_.finish({key_state_});
  }

 private:
  /// Computes those channels of dK and of dV.
  void own_keys(Interval of_k, Interval of_v) {
    const bool grad_k = of_k.size() > 0;
    const bool sums_biases = grad_k && of_k.begin == 0;
    const PlannedBiasSums& sums = pass_.workspace().bias_sums;
    const AttentionKernel kernel(plan_, problem_, device_, tiling_.keys,
                                 {.reduction_groups = sums_biases ? sums.reduction_groups() : std::nullopt});
    const auto use = [&](int bias) { return BiasUse{.sums = sums_biases ? sums.shape(bias) : std::nullopt}; };
    KernelConfig config = kernel.config(problem_, problem_.grad_k.dtype, {use(0), use(1)},
                                        sums_biases ? pass_.workspace().captured_sums.learned() : 0);
    config.flag("kGradK", grad_k)
        .flag("kGradV", of_v.size() > 0)
        .number("kFirstChannel", greater(of_k.begin, of_v.begin))
        .number("kKeyChannels", compiled_size(greater(of_k.size(), 1)))
        .number("kValueChannels", compiled_size(greater(of_v.size(), 1)));

    const StagedBackward& tensors = pass_.tensors();
    const SplitResults gradients(plan_, kernel.schedule(), tensors.grad_k.target().slice(of_k),
                                 tensors.grad_v.target().slice(of_v));
    const KernelTemplate& of_keys = tiling_.queries ? kKeys : kFused;
    launch(kernel, grad_k ? of_keys : kValues, config, gradients);
    key_state_ = kernel.schedule().state;
  }

  void own_queries(const Tiling& tiling, Interval channels) {
    const AttentionKernel kernel(plan_, problem_, device_, tiling);
    KernelConfig config = kernel.config(problem_, problem_.grad_q.dtype);
    const bool sums_rows = channels.begin == 0;
    pass_.describe_row_sums(config, sums_rows);
    if (sums_rows) pass_.reserve_row_sums(kernel.schedule());
    config.number("kFirstChannel", channels.begin).number("kChannels", compiled_size(channels.size()));
    launch(kernel, kQueries, config,
           {plan_, kernel.schedule(), pass_.tensors().grad_q.target().slice(channels), {}});
    if (sums_rows) pass_.merge_row_sums(kernel.schedule());
  }

  void launch(const AttentionKernel& planned, const KernelTemplate& kernel, const KernelConfig& config,
              const SplitResults& results) {
    planned.launch(plan_, kernel, config, {q_, keys_[0], keys_[1]},
                   [=, tensors = pass_.tensors(), arrays = pass_.workspace()](void* workspace) {
                     return kernels::BackwardParams{.grad_out = tensors.grad_out.in(workspace),
                                                    .grad_lse = tensors.grad_lse,
                                                    .workspace = arrays.in(workspace),
                                                    .grad_q = results.whole(workspace).out,
                                                    .partial_grad_q = results.parts(workspace).out,
                                                    .key_gradients = results.key_gradients(workspace)};
                   });
    results.merge(plan_, planned.schedule());
  }

  LaunchPlan& plan_;
  const core::BackwardProblem& problem_;
  const DeviceInfo& device_;
  BackwardTiling tiling_;
  DeviceTensor q_;
  std::array<DeviceTensor, 2> keys_;
  BackwardPass pass_;
  Address key_state_{};
};

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  route_forward(plan, problem, device, {.reader = Reader::threads, .launch = launch_forward});
}

void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device) {
  BackwardPlanner(plan, problem, device).plan_kernels();
}

}  // namespace

constexpr Family kFamily{
    .name = "sm80",
    .backend = Backend::sm80,
    .features = kMaskKinds | kScoreTerms | Features::score_function | Features::ragged | Features::pages |
                Features::fp8_cache | Features::fp8_queries | Features::token_scales | Features::gqa |
                Features::two_batch_axes | Features::bias | Features::sinks | Features::dropout |
                Features::deterministic | Features::batch_invariant | Features::largest_score,
    .forward = plan_forward,
    .backward = plan_backward};

}  // namespace foveal::cuda::sm80
