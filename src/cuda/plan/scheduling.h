// Plans how the blocks of a persistent kernel share its work.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "cuda/plan/mask_tables.h"
#include "cuda/plan/portions.h"
#include "cuda/runtime/device.h"
#include "kernels/schedule/schedule.h"

namespace foveal::cuda {

struct PlannedSchedule {
  Schedule schedule{};
  Address state{};
  Address entries{};
  Address listed{};
  Address works{};
  Address counted{};
  Address heavy{};
  int blocks = 0;
  /// The rows that each part has room for.
  int part_rows = 0;
  bool is_repeat = false;
  /// If given, the kernel is launched for each, and has a state for each.
  std::optional<Portions> portions{};
  int group_size = 1;

  /// The most parts that split tiles can have between them.
  [[nodiscard]] int most_parts() const {
    return schedule.regular.parts > 1 ? schedule.regular.items : schedule.splitting.most_parts;
  }

  [[nodiscard]] Schedule in(void* workspace, int portion = 0) const;
  /// A line about the kernel `entry`, for people.
  [[nodiscard]] std::string describe(std::string_view entry, const TileShape& shape) const;
};

/// As in Schedule.
struct ScheduleLimits {
  std::optional<ReductionGroups> reduction_groups{};
  int fewest_rows = 0;
  bool splits = true;
  bool shares_tiles = false;
  bool batch_first = false;
  /// If given, the states of kernels whose sequences shared tiles. There is then work only after crosstalk.
  std::array<Address, 2> repeats{};
  /// Needs sequences that are all alike and no sparse mask, and takes the place of all the above.
  std::optional<PlannedPortions> portions{};
};

/// Whether a schedule that is free to split tiles of that shape might do so.
bool may_split(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape);

/// Adds the planning kernels that the schedule needs, if any.
PlannedSchedule plan_schedule(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                              const TileShape& shape, const PlannedAttention& attention,
                              const ScheduleLimits& limits);

}  // namespace foveal::cuda
