#include "cuda/families/sm90/forward_tiling.h"

#include "cuda/plan/cost.h"

namespace foveal::cuda::sm90 {
namespace {

/// At small head sizes the softmax outlasts the products, and more warpgroups fill the gaps. But their taller
/// tiles waste more rows, and make fewer items to share out.
int consumer_groups(const core::Problem& problem, const DeviceInfo& device) {
  const int size = greater(problem.head_size, problem.value_size);
  if (size > 96 || !is_plain(problem) || problem.is_sparse() || problem.has(Features::batch_invariant))
    return 2;
  const auto load = [&](int groups) {
    return busiest_load(problem, device,
                        {.owner = Owner::queries, .tile_rows = groups * kWarpgroupRows, .overhead = 128});
  };
  // The factors are what a key costs each tile, fitted to measurements.
  const double of_two = load(2);
  const double of_three = load(3) * (size <= 64 ? 1.2 : 1.33);
  const double of_four = load(4) * 1.65;
  if (size <= 64 && of_four < lesser(of_two, of_three)) return 4;
  return of_three < of_two ? 3 : 2;
}

/// Whether a call is large and regular enough to repay a kernel of its own.
bool fills_gpu_with_equal_rows(const core::Problem& problem, const DeviceInfo& device) {
  const i64 rows = i64{problem.sequences.batch_size} * problem.query_heads * problem.likely_queries;
  return is_plain(problem) && !problem.is_sparse() && !problem.mask.band.limited() &&
         !problem.sequences.ragged() && !problem.pages.given() && !problem.has(Features::batch_invariant) &&
         rows >= i64{256} * device.sm_count;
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
  tiling.queries = groups * kWarpgroupRows;
  // A key costs half a register for its score and a quarter for its P.
  tiling.keys = lesser((registers - value / 2) * 4 / 3, 128) / 16 * 16;
  const bool tailored = fills_gpu_with_equal_rows(problem, device);
  if (tailored) tiling.keys = even_tile(problem.likely_keys, tiling.keys);
  fit(tiling, bytes);
  // Wide heads gain more from tiles that divide the usual lengths than from 16 more keys.
  if (value > 128 && tiling.keys > 64) tiling.keys = tiling.keys / 32 * 32;
  tiling.queries_in_registers = is_plain(problem) && tiling.keys * 3 / 4 + value / 2 + head / 4 <= registers;
  // They must be used twice to repay their reading.
  if (tailored && problem.likely_keys <= tiling.keys) tiling.queries_in_registers = false;

  // What is left of shared memory is spent in the order of its worth.
  if (!tiling.queries_in_registers || head <= 64) deepen(tiling, &Tiling::owned_stages, bytes);
  bytes.other = tiling.queries * row_bytes(value);
  tiling.stages_result = core::size_of(problem.out.dtype) == 2 && fits(tiling, bytes);
  if (!tiling.stages_result) bytes.other = 0;
  if (groups > 2) deepen(tiling, &Tiling::streamed_stages, bytes);

  // By measurement. Near head size 128, a plain softmax fits under the other group's products unaided,
  // once the groups have had time to drift apart.
  const bool brief = busiest_load(problem, device, {Owner::queries, tiling.queries, 0}) <= 16 * tiling.keys;
  tiling.ping_pong = groups > 2 || value <= 64 || value > 128 || !is_plain(problem) || brief;
  tiling.skips_steps = groups > 2 && problem.mask.band.limited();
  return tiling;
}

}  // namespace foveal::cuda::sm90
