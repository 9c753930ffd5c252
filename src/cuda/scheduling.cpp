#include "cuda/scheduling.h"

#include "cuda/kernel_config.h"
#include "cuda/tune.h"
#include "kernels/support/params.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kPlanWork{"foveal_plan_work", "kernels/support/plan_work.cuh", "support::PlanWork"};

}  // namespace

Schedule PlannedSchedule::in(void* workspace) const {
  Schedule placed = schedule;
  placed.state = state.in<ScheduleState>(workspace);
  placed.list = list.in<ListEntry>(workspace);
  return placed;
}

const char* PlannedSchedule::describe() const {
  if (list.in_workspace) return "tiles listed on the device, longest sequence first";
  return state.in_workspace ? "tiles claimed as blocks come free" : "tiles dealt out evenly";
}

PlannedSchedule plan_schedule(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                              Owner owner, int tile_rows) {
  const rules::Sequences& sequences = problem.sequences;
  const bool owns_keys = owner == Owner::keys;
  const rules::Layout& layout = owns_keys ? sequences.keys : sequences.queries;
  const int heads = owns_keys ? problem.key_heads : problem.query_heads;
  const i64 all_tiles = QueryTiles{tile_rows}.first(layout, sequences.batch_size, layout.rows);
  check_count(all_tiles * heads);
  const auto items = static_cast<int>(layout.rows == 0 ? 0 : all_tiles * heads);
  if (items == 0) return {};

  // Later queries see more keys under a limit on the right; for keys it is the other way round.
  const bool limited_right = problem.band.right < problem.band.left;
  PlannedSchedule planned{
      .schedule = {.tiles = sequences.ragged() ? static_cast<int>(all_tiles) : ceil_div(layout.rows, tile_rows),
                   .heads = heads,
                   .tile_rows = tile_rows,
                   .owns_keys = owns_keys,
                   .last_first = problem.band.limited() && limited_right != owns_keys,
                   .sorted_items = problem.band.limited() ? tune("T_SORTED", 3) * device.multiprocessors : 0},
      .blocks = lesser(items, device.multiprocessors)};

  const bool uneven = tune("T_DYNAMIC", problem.band.limited()) && items > planned.blocks;
  if (!sequences.ragged() && !uneven) return planned;
  planned.state = plan.reserve(sizeof(ScheduleState));
  if (sequences.ragged()) planned.list = plan.reserve(static_cast<std::size_t>(all_tiles) * sizeof(ListEntry));
  plan.launch(KernelConfig().instantiate(kPlanWork, support::kThreads), {.threads = support::kThreads},
              [=](void* workspace) { return support::PlanWorkParams{sequences, planned.in(workspace)}; });
  return planned;
}

}  // namespace foveal::cuda
