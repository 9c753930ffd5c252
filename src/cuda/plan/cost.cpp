#include "cuda/plan/cost.h"

namespace foveal::cuda {
namespace {

int typical_rows(const core::Problem& problem, const rules::Layout& layout, int likely) {
  return layout.packed() ? lesser(likely, layout.rows / greater(problem.sequences.batch_size, 1)) : likely;
}

}  // namespace

int typical_queries(const core::Problem& problem) {
  return typical_rows(problem, problem.sequences.queries, problem.likely_queries);
}

int typical_keys(const core::Problem& problem) {
  return typical_rows(problem, problem.sequences.keys, problem.likely_keys);
}

double busiest_load(const core::Problem& problem, const DeviceInfo& device, const WorkShape& shape) {
  const bool owns_keys = shape.owner == Owner::keys;
  const int owned = owns_keys ? typical_keys(problem) : typical_queries(problem);
  const double streamed = owns_keys ? typical_queries(problem) : typical_keys(problem);
  const i64 items = i64{problem.sequences.batch_size} *
                    (owns_keys ? problem.key_heads : problem.query_heads) * ceil_div(owned, shape.tile_rows) *
                    shape.parts;
  const auto item_load = [&](double rows) {
    return rows * (owns_keys ? problem.group_size() : 1) / shape.parts + shape.overhead;
  };
  const rules::Band& band = problem.mask.band;
  if (!band.limited())
    return static_cast<double>(ceil_div<i64>(items, device.sm_count)) * item_load(streamed);

  const double longest =
      lesser(streamed, static_cast<double>(band.left) + static_cast<double>(band.right) + shape.tile_rows);
  const double mean = longest < streamed
                          ? longest
                          : clamped(streamed - (owned - shape.tile_rows) / 2.0, streamed / 2, streamed);
  return greater(static_cast<double>(items) / device.sm_count * item_load(mean), item_load(longest));
}

}  // namespace foveal::cuda
