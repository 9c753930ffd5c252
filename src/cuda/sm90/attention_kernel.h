// What the launches of the Hopper attention kernels have in common.
#pragma once

#include <string>

#include "cuda/kernel_config.h"
#include "cuda/sm90/tiling.h"
#include "cuda/staging.h"
#include "kernels/sm90/params.h"

namespace foveal::cuda::sm90 {

struct Inputs {
  DeviceTensor q;
  DeviceTensor k;
  DeviceTensor v;
};

Inputs stage_inputs(LaunchPlan& plan, const core::Problem& problem);

Attention attention_of(const core::Problem& problem);

/// The members that every attention kernel's configuration has.
KernelConfig attention_config(const core::Problem& problem, const Tiling& tiling, DType result);

std::string describe(const Tiling& tiling, const PlannedSchedule& schedule);

/// `make_params(workspace)` need not fill in the schedule.
template <class MakeParams>
PlannedSchedule launch_persistent(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                                  const KernelTemplate& kernel, const KernelConfig& config, const Tiling& tiling,
                                  MakeParams make_params) {
  const PlannedSchedule schedule = plan_schedule(plan, problem, device, tiling.owner, tiling.owned_rows());
  // One warpgroup for every 64 owned rows, and one more to feed them.
  const int threads = 128 * (tiling.owned_rows() / 64 + 1);
  plan.note([=] { return std::string(kernel.entry) + ": " + describe(tiling, schedule); });
  plan.launch(config.instantiate(kernel, threads), {schedule.blocks, threads, foveal::sm90::kSharedBytes},
              [=](void* workspace) {
                auto params = make_params(workspace);
                params.schedule = schedule.in(workspace);
                return params;
              });
  return schedule;
}

}  // namespace foveal::cuda::sm90
