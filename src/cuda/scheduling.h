// Plans how the blocks of a persistent kernel share its work.
#pragma once

#include "core/problem.h"
#include "cuda/device.h"
#include "cuda/launch_plan.h"
#include "kernels/schedule.h"

namespace foveal::cuda {

/// The side of which a block owns one tile while it streams the other.
enum class Owner : std::uint8_t { queries, keys };

struct PlannedSchedule {
  Schedule schedule{};
  Address state{};
  Address list{};
  int blocks = 0;

  [[nodiscard]] Schedule in(void* workspace) const;
  [[nodiscard]] const char* describe() const;
};

/// Adds the planning kernel if the schedule needs one.
PlannedSchedule plan_schedule(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                              Owner owner, int tile_rows);

}  // namespace foveal::cuda
