#include "cuda/sm90/forward_tiling.h"

namespace foveal::cuda::sm90 {
namespace {

/// How long the busiest block would take, in keys streamed past a tile of that many warpgroups.
double keys_of_busiest_block(const core::Problem& problem, const DeviceInfo& device, int groups) {
  // Starting and ending an item take as long as this many keys.
  constexpr double kOverhead = 128;
  const int rows = groups * kGroupRows;
  const int queries = typical_queries(problem);
  const double keys = typical_keys(problem);
  const i64 items = i64{problem.sequences.batch_size} * problem.query_heads * ceil_div(queries, rows);
  const rules::Band& band = problem.band;
  if (!band.limited())
    return static_cast<double>(ceil_div<i64>(items, device.multiprocessors)) * (keys + kOverhead);

  const double longest =
      lesser(keys, static_cast<double>(band.left) + static_cast<double>(band.right) + rows);
  const double mean = longest < keys ? longest : clamped(keys - (queries - rows) / 2.0, keys / 2, keys);
  return greater(static_cast<double>(items) / device.multiprocessors * (mean + kOverhead),
                 longest + kOverhead);
}

/// At small head sizes the softmax outlasts the products, and more warpgroups fill the gaps. But their taller
/// tiles waste more rows, and make fewer items to share out.
int consumer_groups(const core::Problem& problem, const DeviceInfo& device) {
  const int size = greater(problem.head_size, problem.value_size);
  if (size > 96 || !is_plain(problem) || is_sparse(problem) || problem.batch_invariant) return 2;
  // The factors are what a key costs each tile, fitted to measurements.
  const double of_two = keys_of_busiest_block(problem, device, 2);
  const double of_three = keys_of_busiest_block(problem, device, 3) * (size <= 64 ? 1.2 : 1.33);
  const double of_four = keys_of_busiest_block(problem, device, 4) * 1.65;
  if (size <= 64 && of_four < lesser(of_two, of_three)) return 4;
  return of_three < of_two ? 3 : 2;
}

/// Whether a call is large and regular enough to repay a kernel of its own.
bool fills_gpu_with_equal_rows(const core::Problem& problem, const DeviceInfo& device) {
  const i64 rows = i64{problem.sequences.batch_size} * problem.query_heads * problem.likely_queries;
  return is_plain(problem) && !is_sparse(problem) && !problem.band.limited() && !problem.sequences.ragged() &&
         !problem.pages.given() && !problem.batch_invariant && rows >= i64{256} * device.multiprocessors;
}

/// The narrowest tile, of the few below `widest`, that covers `keys` in as many steps.
int even_tile(int keys, int widest) {
  const int steps = greater(ceil_div(keys, widest), 1);
  return clamped(round_up(ceil_div(keys, steps), 16), lesser(80, widest), widest);
}

}  // namespace

ForwardTiling choose_forward_tiling(const core::ForwardProblem& problem, const DeviceInfo& device) {
  const int head = compiled_size(problem.head_size);
  const int value = compiled_size(problem.value_size);
  const int groups = consumer_groups(problem, device);
  const int registers = tile_registers(groups);
  Footprint bytes{row_bytes(head), row_bytes(head) + row_bytes(value), staged_bias(problem).has_value()};

  ForwardTiling tiling;
  tiling.queries = groups * kGroupRows;
  // A key costs half a register for its score and a quarter for its weight.
  tiling.keys = lesser((registers - value / 2) * 4 / 3, 128) / 16 * 16;
  if (fills_gpu_with_equal_rows(problem, device)) tiling.keys = even_tile(problem.likely_keys, tiling.keys);
  fit(tiling, bytes);
  // Wide heads gain more from tiles that divide the usual lengths than from 16 more keys.
  if (value > 128 && tiling.keys > 64) tiling.keys = tiling.keys / 32 * 32;
  tiling.queries_in_registers = is_plain(problem) && tiling.keys * 3 / 4 + value / 2 + head / 4 <= registers;

  // What is left of shared memory is spent in the order of its worth.
  if (!tiling.queries_in_registers || head <= 64) deepen(tiling, &Tiling::owned_stages, bytes);
  bytes.other = tiling.queries * row_bytes(value);
  tiling.stages_result = core::size_of(problem.out.dtype) == 2 && fits(tiling, bytes);
  if (!tiling.stages_result) bytes.other = 0;
  if (groups > 2) deepen(tiling, &Tiling::streamed_stages, bytes);

  // By measurement. Near head size 128, a plain softmax fits under the other group's products unaided.
  tiling.takes_turns = groups > 2 || value <= 64 || value > 128 || !is_plain(problem);
  tiling.skips_steps = groups > 2 && problem.band.limited();
  return tiling;
}

}  // namespace foveal::cuda::sm90
