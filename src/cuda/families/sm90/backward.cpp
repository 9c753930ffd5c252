#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/backward_tiling.h"
#include "cuda/families/sm90/family.h"
#include "cuda/plan/backward/pass.h"
#include "cuda/plan/split_tiles.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kKeys{"foveal_backward_dkdv", "kernels/families/sm90/backward_dkdv.cuh",
                               "sm90::BackwardDkDv"};
constexpr KernelTemplate kQueries{"foveal_backward_dq", "kernels/families/sm90/backward_dq.cuh",
                                  "sm90::BackwardDq"};

/// Adds one backward pass to a plan. The constructor stages the tensors, and `plan_kernels` does the rest.
class BackwardPlanner {
 public:
  BackwardPlanner(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device)
      : plan_(plan),
        problem_(problem),
        device_(device),
        tiling_(choose_backward_tiling(problem, device)),
        inputs_(stage_inputs(plan, problem, stage_queries(plan, problem, Reader::tma))),
        pass_(plan, problem, device, tiling_.grad_k, !tiling_.grad_q) {}

  void plan_kernels() {
    plan_.note([reason = tiling_.reason] { return reason; });
    if (tiling_.preprocessed_groups)
      plan_.note([] { return "its spare warps do most of the passes before and after it"; });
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
    return {query_state, own_keys(keys, tiling_.grad_k)};
  }

  /// Both return the schedule's state.
  Address own_keys(const AttentionKernel& planned, const Tiling& tiling) {
    const PlannedBiasSums& sums = pass_.workspace().bias_sums;
    KernelConfig config = planned.config(problem_, problem_.grad_k.dtype, {sums.shape(0), sums.shape(1)},
                                         pass_.workspace().captured_sums.learned());
    const bool can_fuse_passes = !tiling_.grad_q && !problem_.sequences.ragged() && !problem_.is_sparse();
    config.flag("kGradQ", !tiling_.grad_q)
        .flag("kPaired", tiling_.pairs_groups)
        .flag("kOverlapsExponentials", tiling_.overlaps_exponentials)
        .flag("kEarlyTerms", tiling_.early_terms)
        .number("kHeldChannels", tiling_.held_channels)
        .flag("kFusedPasses", can_fuse_passes);
    if (can_fuse_passes) config.type("Out", problem_.out.dtype);
    const StagedBackward& tensors = pass_.tensors();
    return launch(planned, kKeys, config, tiling,
                  {plan_, planned.schedule(), tensors.grad_k.target(), tensors.grad_v.target()});
  }

  Address own_queries(const Tiling& tiling, ScheduleLimits limits) {
    limits.splits &= !needs_whole_rows(problem_);
    const AttentionKernel planned(plan_, problem_, device_, tiling, limits);
    KernelConfig config = planned.config(problem_, problem_.grad_q.dtype);
    config.number("kTermsQueries", tiling_.grad_k.queries)
        .flag("kSumsRows", needs_row_sums(problem_))
        .flag("kCorrectsDelta", problem_.corrects_delta());
    config.type("Out", problem_.out.dtype);
    return launch(planned, kQueries, config, tiling,
                  {plan_, planned.schedule(), pass_.tensors().grad_q.target(), {}});
  }

  Address launch(const AttentionKernel& planned, const KernelTemplate& kernel, const KernelConfig& config,
                 const Tiling& tiling, const SplitResults& results) {
    planned.launch(plan_, kernel, config, inputs_,
                   [=, tensors = pass_.tensors(), arrays = pass_.workspace()](void* workspace) {
                     return foveal::sm90::BackwardParams{
                         {.grad_out = tile_source(tensors.grad_out, tiling.queries, workspace),
                          .workspace = arrays.in(workspace),
                          .key_gradients = results.key_gradients(workspace)},
                         tensors.term_sources(workspace),
                         tensors.grad_q.target().in(workspace),
                         results.parts(workspace).out};
                   });
    results.merge(plan_, planned.schedule());
    return planned.schedule().state;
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
