#include "cuda/plan/cost.h"

#include "kernels/tiles/tile_numbers.h"

namespace foveal::cuda {
namespace {

int typical_rows(const core::Problem& problem, const rules::Layout& layout) {
  if (!layout.packed()) return layout.rows;
  return lesser(layout.longest, ceil_div(layout.rows, greater(problem.sequences.batch_size, 1)));
}

}  // namespace

int typical_queries(const core::Problem& problem) { return typical_rows(problem, problem.sequences.queries); }

int typical_keys(const core::Problem& problem) {
  return problem.has(Features::key_indices) ? problem.key_indices.count
                                            : typical_rows(problem, problem.sequences.keys);
}

i64 band_width(const core::Problem& problem) {
  const rules::Band& band = problem.mask.band;
  const auto reach = [](i64 side) { return clamped<i64>(side, -rules::kMaxRows, 2LL * rules::kMaxRows); };
  return greater<i64>(reach(band.left) + reach(band.right) + 1, 0);
}

bool is_crowd_of_tiny(const core::Problem& problem, const DeviceInfo& device) {
  return typical_queries(problem) < 64 &&
         i64{problem.sequences.batch_size} * problem.query_heads > i64{8} * device.sm_count;
}

double busiest_load(const core::Problem& problem, const DeviceInfo& device, const WorkShape& shape) {
  const bool owns_keys = shape.owner == Owner::keys;
  const int owned = owns_keys ? typical_keys(problem) : typical_queries(problem);
  const double streamed = owns_keys ? typical_queries(problem) : typical_keys(problem);
  const int heads = owns_keys ? problem.key_heads : problem.query_heads / shape.packed_heads;
  const i64 items = i64{problem.sequences.batch_size} * heads *
                    TileNumbers{shape.tile_rows, shape.packed_heads}.of(owned) * shape.parts;
  const double span = static_cast<double>(shape.tile_rows) / shape.packed_heads;
  const auto item_load = [&](double rows) {
    return rows * (owns_keys ? problem.group_size() : 1) / shape.parts + shape.overhead;
  };
  const rules::Band& band = problem.mask.band;
  if (!band.limited() || problem.has(Features::key_indices))
    return static_cast<double>(ceil_div<i64>(items, device.sm_count)) *
           item_load(round_up(static_cast<int>(streamed), shape.step_rows));

  const double longest =
      lesser(streamed, static_cast<double>(band.left) + static_cast<double>(band.right) + span);
  const double mean =
      longest < streamed ? longest : clamped(streamed - (owned - span) / 2, streamed / 2, streamed);
  // Each edge of the band wastes half a step, but for a diagonal that runs through the tiles' corners.
  const double waste =
      ((longest < streamed ? 1 : 0) + (span < shape.step_rows ? 1 : 0)) * (shape.step_rows / 2.0);
  return greater(static_cast<double>(items) / device.sm_count * item_load(mean + waste),
                 item_load(longest + waste));
}

}  // namespace foveal::cuda
