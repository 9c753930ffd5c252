#include "cuda/plan/scheduling.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "cuda/plan/cost.h"
#include "cuda/plan/pass_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kCountSteps{"foveal_count_steps", "kernels/passes/count_steps.cuh",
                                     "passes::CountSteps"};
constexpr KernelTemplate kPlanWork{"foveal_plan_work", "kernels/passes/plan_work.cuh", "passes::PlanWork"};

/// Enough to even out the blocks' finishing times, but few enough that their heads fit in L2 together.
int sorted_items(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape) {
  if (!problem.mask.band.limited() && !problem.mask.columns.causal) return 0;
  // A row of Q and dO, and of dQ in fp32, for each head of the group; or a row of K and V.
  const i64 channels = problem.head_size + problem.value_size;
  const i64 row_bytes =
      shape.owner == Owner::keys ? 4 * channels * greater(problem.group_size(), 1) : 2 * channels;
  const i64 fitting = device.usable_l2_bytes() / (row_bytes * shape.owned_rows());
  return static_cast<int>(clamped<i64>(fitting, device.sm_count, 4LL * device.sm_count));
}

/// The most parts that one tile could be split into. Only sums over queries can be split.
i64 parts_of_tile(const core::Problem& problem, const TileShape& shape) {
  if (shape.owner != Owner::keys) return 1;
  const int queries = problem.sequences.queries.most_rows();
  return ceil_div<i64>(i64{ceil_div(queries, shape.queries)} * problem.group_size(),
                       TileCounts::kLeastPartLimit);
}

/// Into how many equal parts, up to `most`, each of that many tiles of keys is best split.
int best_parts(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape, i64 tiles,
               i64 most) {
  // Starting and ending a part take as long as four steps, and so does the launch that merges them.
  const int overhead = 4 * shape.queries;
  const auto load = [&](int parts) {
    return busiest_load(problem, device, {Owner::keys, shape.keys, overhead, parts}) +
           (parts > 1 ? overhead : 0);
  };
  const i64 room = i64{TileCounts::kPartsPerBlock} * device.sm_count / tiles;
  const auto limit = static_cast<int>(greater<i64>(lesser(most, room), 1));
  return std::ranges::min(std::views::iota(1, limit + 1), {}, load);
}

void plan_counting(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device, i64 tile_numbers,
                   PlannedSchedule& planned) {
  Schedule& schedule = planned.schedule;
  const bool varies_by_head = problem.mask.columns.heads > 1 || problem.dense_mask().strides.head != 0;
  TileCounts& counts = schedule.counts;
  counts.heads = varies_by_head ? schedule.heads : 1;
  counts.tile_count = static_cast<int>(tile_numbers) * counts.heads;
  counts.blocks = device.sm_count;
  planned.counted = plan.reserve(counts.tile_count * sizeof(CountedTile));
}

/// `parts` is how many there would be if every tile were split as far as it may be, or 0 if none may.
void plan_heavy_items(LaunchPlan& plan, i64 parts, PlannedSchedule& planned) {
  TileCounts& counts = planned.schedule.counts;
  planned.heavy = plan.reserve(sizeof(HeavyItem) * TileCounts::kHeavyItemsPerBlock * counts.blocks);
  counts.most_parts = static_cast<int>(lesser<i64>(parts, i64{TileCounts::kPartsPerBlock} * counts.blocks));
  planned.blocks = clamped(counts.most_parts, planned.blocks, counts.blocks);
}

const char* describe_order(const PlannedSchedule& planned) {
  if (planned.schedule.group_steps > 1) return "tiles that share a bias go to one block, to be deterministic";
  if (planned.heavy.in_workspace) return "tiles counted on the device, heavy ones first";
  if (planned.list.in_workspace) return "tiles listed on the device, longest sequence first";
  return planned.state.in_workspace ? "tiles claimed as blocks come free" : "tiles dealt out evenly";
}

}  // namespace

Schedule PlannedSchedule::in(void* workspace) const {
  Schedule placed = schedule;
  placed.state = state.in<ScheduleState>(workspace);
  placed.list = list.in<ListEntry>(workspace);
  placed.counts.tiles = counted.in<CountedTile>(workspace);
  placed.counts.heavy = heavy.in<HeavyItem>(workspace);
  return placed;
}

std::string PlannedSchedule::describe(std::string_view entry, const TileShape& shape) const {
  const int parts = schedule.regular.parts;
  return fmt::format("{}: tiles of {} queries x {} keys, {} blocks, {}{}", entry, shape.queries, shape.keys,
                     blocks, parts > 1 ? fmt::format("each tile split in {}, ", parts) : "",
                     describe_order(*this));
}

PlannedSchedule plan_schedule(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                              const TileShape& shape, const PlannedAttention& attention,
                              const ScheduleLimits& limits) {
  const std::optional<ReductionGroups>& reduction_groups = limits.reduction_groups;
  const rules::Sequences& sequences = problem.sequences;
  const bool owns_keys = shape.owner == Owner::keys;
  const rules::Layout& layout = owns_keys ? sequences.keys : sequences.queries;
  const int heads = owns_keys ? problem.key_heads : problem.query_heads;
  const i64 tile_numbers = TileNumbers{shape.owned_rows()}.count(layout, sequences.batch_size);
  const int longest = layout.most_rows();
  if (longest == 0 || tile_numbers * heads == 0) return {};

  const ReductionGroups all{sequences.batch_size / sequences.inner_size, sequences.inner_size, heads};
  const ReductionGroups chosen = reduction_groups.value_or(all);
  const bool listed = sequences.ragged() && !reduction_groups;
  const i64 tiles = listed ? tile_numbers : ceil_div(longest, shape.owned_rows());
  const i64 items = tiles * (listed ? heads : chosen.count());
  check_count(greater(items, tile_numbers * heads));

  // Later queries see more keys under a limit on the right; for keys it is the other way round.
  const bool limited_right = problem.mask.band.right <= problem.mask.band.left;
  PlannedSchedule planned{
      .schedule = {.reduction_groups = chosen,
                   .group_steps = ceil_div(all.outer, chosen.outer) * ceil_div(all.inner, chosen.inner) *
                                  ceil_div(all.heads, chosen.heads),
                   .tiles = static_cast<int>(tiles),
                   .heads = heads,
                   .tile_rows = shape.owned_rows(),
                   .owns_keys = owns_keys,
                   .last_first = limited_right != owns_keys,
                   .sorted_items = sorted_items(problem, device, shape),
                   .fewest_rows = limits.fewest_rows},
      .blocks = static_cast<int>(lesser<i64>(items, device.sm_count))};
  // Items that are all sorted by cost can be dealt out, which saves the planning kernel.
  const bool uneven = problem.mask.band.limited() && items > planned.schedule.sorted_items;
  const i64 parts = reduction_groups ? 1 : parts_of_tile(problem, shape);
  const bool regular =
      !sequences.ragged() && !sequences.diagonals.given() && !problem.is_sparse() && !reduction_groups;
  if (regular) {
    planned.schedule.make_regular(sequences, best_parts(problem, device, shape, items, parts));
    planned.blocks = lesser(planned.schedule.regular.items, device.sm_count);
  }
  // Unlike sequences are split by the counts of their steps. That takes two more launches, which only a tile
  // of many steps repays.
  const bool counted =
      problem.is_sparse() || (!regular && parts > 4 && best_parts(problem, device, shape, items, parts) > 1);
  if (!sequences.ragged() && !counted && !uneven) return planned;

  planned.state = plan.reserve(sizeof(ScheduleState));
  if (listed) planned.list = plan.reserve(tiles * sizeof(ListEntry));
  if (counted) plan_counting(plan, problem, device, tile_numbers, planned);
  if (counted && !reduction_groups) plan_heavy_items(plan, parts > 1 ? parts * items : 0, planned);

  const auto params = [=](void* workspace) {
    return passes::PlanWorkParams{attention.in(workspace), planned.in(workspace)};
  };
  if (counted) {
    launch_pass(plan, kCountSteps, mask_config(problem, shape),
                ceil_div(planned.schedule.counts.tile_count, passes::kWarps), params);
  }
  launch_pass(plan, kPlanWork, {}, 1, params);
  return planned;
}

}  // namespace foveal::cuda
