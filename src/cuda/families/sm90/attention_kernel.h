// What the launches of the Hopper attention kernels have in common.
#pragma once

#include <numeric>
#include <optional>

#include "cuda/families/sm90/tensor_map.h"
#include "cuda/families/sm90/tiling.h"
#include "cuda/plan/scheduling.h"
#include "cuda/plan/staging.h"
#include "kernels/families/sm90/params.h"

namespace foveal::cuda::sm90 {

/// What both passes read.
struct Inputs {
  DeviceTensor q;
  DeviceTensor k;
  DeviceTensor v;
  /// Has no rows unless a bias is staged.
  DeviceTensor bias;
  /// K and V are read where they lie, and not by TMA.
  bool gathered = false;
};

/// `q` comes from stage_queries.
Inputs stage_inputs(LaunchPlan& plan, const core::Problem& problem, const DeviceTensor& q,
                    bool gathered = false);

/// The keys in one copy, which must not cross the end of a page.
inline int box_keys(const core::Problem& problem, const Tiling& tiling) {
  return tiling.gathers ? 1 : std::gcd(problem.pages.page_size, tiling.keys);
}

/// One attention kernel, once the pre-passes that it needs are in the plan.
class AttentionKernel {
 public:
  AttentionKernel(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                  const Tiling& tiling, const ScheduleLimits& limits = {})
      : tiling_(with_function_packed(tiling, problem)),
        attention_(plan, problem, tiling_),
        schedule_(plan_schedule(plan, problem, device, tiling_, attention_, limits)),
        box_keys_(box_keys(problem, tiling)) {}

  [[nodiscard]] const PlannedSchedule& schedule() const { return schedule_; }

  /// Without mask tables.
  [[nodiscard]] Attention attention() const { return attention_.without_tables(); }

  /// The members that every attention kernel's configuration has. The last two are the sums that it adds to.
  [[nodiscard]] KernelConfig config(const core::Problem& problem, DType result,
                                    const std::array<std::optional<rules::BroadcastShape>, 2>& bias_sums = {},
                                    int learned_tensors = 0) const;

  /// `make_params(workspace)` need only fill in the members that its own pass has.
  template <class MakeParams>
  void launch(LaunchPlan& plan, const KernelTemplate& kernel, const KernelConfig& config,
              const Inputs& inputs, MakeParams make_params) const {
    // One warpgroup for every 64 owned rows, but at least two, and one or two more to feed them.
    const int threads =
        128 * (greater(tiling_.owned_rows() / kWarpgroupRows, 2) + (tiling_.has_helpers ? 2 : 1));
    plan.note([entry = kernel.entry, tiling = tiling_, schedule = schedule_] {
      return schedule.describe(entry, tiling);
    });
    plan.launch(config.instantiate(kernel, threads), {schedule_.blocks, threads, foveal::sm90::kSharedBytes},
                [*this, inputs, make_params](void* workspace, int turn) {
                  auto params = params_of_turn(make_params, workspace, turn);
                  if (tiling_.packed_heads == 1) params.q = tile_source(inputs.q, tiling_.queries, workspace);
                  if (!inputs.gathered) {
                    params.k = tile_source(inputs.k, box_keys_, workspace);
                    params.v = tile_source(inputs.v, box_keys_, workspace);
                  }
                  params.bias = tile_source(inputs.bias, tiling_.queries, workspace);
                  params.attention = attention_.in(workspace);
                  params.schedule = schedule_.in(workspace, turn);
                  return params;
                });
  }

 private:
  static Tiling with_function_packed(Tiling tiling, const core::Problem& problem) {
    tiling.packs_function = should_pack_function(problem, tiling);
    return tiling;
  }

  Tiling tiling_;
  PlannedAttention attention_;
  PlannedSchedule schedule_;
  int box_keys_;
};

}  // namespace foveal::cuda::sm90
