#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/backward_tiling.h"
#include "cuda/families/sm90/family.h"
#include "cuda/families/sm90/stored/plan.h"
#include "cuda/plan/backward/pass.h"
#include "cuda/plan/split_tiles.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kKeys{"foveal_backward_dkdv", "kernels/families/sm90/backward_dkdv.cuh",
                               "sm90::BackwardDkDv"};
constexpr KernelTemplate kQueries{"foveal_backward_dq", "kernels/families/sm90/backward_dq.cuh",
                                  "sm90::BackwardDq"};

/// What both kernels' arguments have, besides what AttentionKernel fills in.
struct SharedParams {
  DeviceTensor grad_out;
  int tile_queries;
  PlannedWorkspace arrays;

  foveal::sm90::SharedBackwardParams operator()(void* workspace) const {
    return {.grad_out = tile_source(grad_out, tile_queries, workspace), .workspace = arrays.in(workspace)};
  }
};

/// Adds one backward pass to a plan. The constructor stages the tensors, and `plan_kernels` does the rest.
class BackwardPlanner {
 public:
  BackwardPlanner(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device)
      : plan_(plan),
        problem_(problem),
        device_(device),
        tiling_(choose_backward_tiling(problem, device)),
        inputs_(stage_inputs(plan, problem, stage_queries(plan, problem, Reader::tma))),
        pass_(plan, problem, device, tiling_.grad_k,
              {.grad_q = tiling_.sums_grad_q(), .grad_bias = !tiling_.stored}) {}

  void plan_kernels() {
    plan_.note([reason = tiling_.reason] { return reason; });
    if (tiling_.preprocessed_groups)
      plan_.note([] { return "its spare warps do most of the passes before and after it"; });
    if (tiling_.stored) return plan_portions(*tiling_.stored);
    const std::array<Address, 2> states =
        plan_round({.splits = !tiling_.shares_tiles, .shares_tiles = tiling_.shares_tiles});
    if (tiling_.shares_tiles) plan_round({.splits = false, .repeats = states});
    pass_.finish({states[1]});
  }

 private:
  /// All planning kernels go first, since one that follows an attention kernel finds no room to start early.
  /// Returns the states of the schedules of dQ and of dK and dV.
  std::array<Address, 2> plan_round(const ScheduleLimits& limits) {
    ScheduleLimits of_keys = limits;
    of_keys.reduction_groups = pass_.workspace().bias_sums.reduction_groups();
    of_keys.batch_first = sums_bias_over_batch(problem_);
    const AttentionKernel keys(plan_, problem_, device_, tiling_.grad_k, of_keys);
    Address query_state{};
    if (tiling_.grad_q) {
      query_state = own_queries(*tiling_.grad_q, limits);
    } else {
      pass_.preprocess(tiling_.preprocessed_groups);
    }
    return {query_state, own_keys(keys)};
  }

  void plan_portions(const stored::StoredTiling& tiling) {
    const stored::StoredPlan stored(plan_, problem_, device_, tiling);
    const AttentionKernel keys(plan_, problem_, device_, tiling_.grad_k, stored.limits_of_keys());
    pass_.preprocess(std::nullopt, stored.zeros());
    plan_.in_turns(tiling.portions.count(), [&] {
      own_keys(keys, stored.layout());
      stored.launch_readers(plan_, problem_, inputs_.k, pass_.tensors().grad_q.target());
    });
    pass_.finish({});
  }

  /// Both return the schedule's state.
  Address own_keys(const AttentionKernel& planned, const std::optional<stored::PlannedLayout>& stored = {}) {
    const PlannedBiasSums& sums = pass_.workspace().bias_sums;
    KernelConfig config = planned.config(problem_, problem_.grad_k.dtype, {sums.shape(0), sums.shape(1)},
                                         pass_.workspace().captured_sums.learned());
    const bool can_fuse_passes =
        tiling_.sums_grad_q() && !problem_.sequences.ragged() && !problem_.is_sparse();
    config.flag("kGradQ", tiling_.sums_grad_q())
        .flag("kStoresGradScores", tiling_.can_store)
        .flag("kPaired", tiling_.pairs_groups)
        .flag("kOverlapsExponentials", tiling_.overlaps_exponentials)
        .flag("kEarlyTerms", tiling_.early_terms)
        .number("kHeldChannels", tiling_.held_channels)
        .flag("kFusedPasses", can_fuse_passes);
    if (can_fuse_passes) config.type("Out", problem_.out.dtype);
    const StagedBackward& tensors = pass_.tensors();
    const SplitResults results(plan_, planned.schedule(), tensors.grad_k.target(), tensors.grad_v.target());
    planned.launch(plan_, kKeys, config, inputs_,
                   [=, shared = shared_params(tiling_.grad_k)](void* workspace, int portion) {
                     return foveal::sm90::DkDvParams{
                         shared(workspace), results.key_gradients(workspace), tensors.term_sources(workspace),
                         tensors.grad_q.target().in(workspace),
                         stored ? stored->in(workspace, portion) : stored::kernels::Layout{}};
                   });
    results.merge(plan_, planned.schedule());
    return planned.schedule().state;
  }

  Address own_queries(const Tiling& tiling, const ScheduleLimits& limits) {
    const AttentionKernel planned(plan_, problem_, device_, tiling, limits);
    KernelConfig config = planned.config(problem_, problem_.grad_q.dtype);
    config.type("Out", problem_.out.dtype);
    pass_.describe_row_sums(config, true);
    pass_.reserve_row_sums(planned.schedule());
    const StagedBackward& tensors = pass_.tensors();
    const SplitResults results(plan_, planned.schedule(), tensors.grad_q.target(), {});
    planned.launch(plan_, kQueries, config, inputs_, [=, shared = shared_params(tiling)](void* workspace) {
      return foveal::sm90::DqParams{shared(workspace), tensors.term_sources(workspace),
                                    results.whole(workspace).out, results.parts(workspace).out};
    });
    pass_.merge_row_sums(planned.schedule());
    results.merge(plan_, planned.schedule());
    return planned.schedule().state;
  }

  [[nodiscard]] SharedParams shared_params(const Tiling& tiling) const {
    return {pass_.tensors().grad_out, tiling.queries, pass_.workspace()};
  }

  LaunchPlan& plan_;
  const core::BackwardProblem& problem_;
  const DeviceInfo& device_;
  BackwardTiling tiling_;
  Inputs inputs_;
  BackwardPass pass_;
};

}  // namespace

void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device) {
  BackwardPlanner(plan, problem, device).plan_kernels();
}

}  // namespace foveal::cuda::sm90
