#include "cuda/families/sm90/forward_tiling.h"

#include <bit>
#include <numeric>

#include "cuda/plan/cost.h"
#include "cuda/plan/scheduling.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr int kWidestTile = 128;

/// At small head sizes the softmax outlasts the products, and more warpgroups fill the gaps. But their taller
/// tiles waste more rows, and make fewer items to share out.
int consumer_groups(const core::Problem& problem, const DeviceInfo& device, const Tiling& tiling) {
  const int size = greater(problem.head_size, problem.value_size);
  const bool has_registers =
      tiling.fp8_products ? size <= 64 && !tiling.gathers : size <= 96 && !tiling.has_helpers;
  if (!has_registers || !is_plain(problem) || problem.is_sparse()) return 2;
  // A row's bits depend on the width of the tiles, which only two and three groups have in common.
  const bool same_width = problem.has(Features::batch_invariant);
  if (same_width && (size > 64 || !tiling.chunks)) return 2;
  const auto load = [&](int groups) {
    return busiest_load(problem, device,
                        {.owner = Owner::queries,
                         .tile_rows = groups * kWarpgroupRows,
                         .overhead = 128,
                         .packed_heads = tiling.packed_heads,
                         .step_rows = groups == 4 ? kWidestTile / 2 : kWidestTile});
  };
  // The factors are what a key costs each tile, fitted to measurements.
  const double of_two = load(2);
  const double of_three = load(3) * (size <= 64 && !tiling.fp8_products ? 1.2 : 1.33);
  const double of_four = load(4) * 1.65;
  if (size <= 64 && !same_width && !tiling.fp8_products) {
    // A ragged batch has more helper kernels, so it gets only one of the tall tiles, whatever its lengths.
    const bool ragged = problem.sequences.ragged();
    if (ragged && (size <= 32 || band_width(problem) <= i64{2} * kWidestTile))
      return of_four < of_two ? 4 : 2;
    if (!ragged && of_four < lesser(of_two, of_three)) return 4;
  }
  return of_three < of_two ? 3 : 2;
}

/// Chooses the height of a tile, and whether the kernel packs heads and splits keys. Both cost a little on
/// each item, so long rows that fill the GPU get a kernel without them. All other calls share one that has
/// both.
void choose_rows(ForwardTiling& tiling, const core::Problem& problem, const DeviceInfo& device) {
  const int heads = packable_heads(problem);
  tiling.packed_heads = heads;
  tiling.keys = kWidestTile;
  const bool can_split = can_split_keys(problem);
  int groups = consumer_groups(problem, device, tiling);
  tiling.queries = groups * kWarpgroupRows;
  const bool needs_parts = can_split && may_split(problem, device, tiling);
  if (needs_parts && !has_cache(problem)) groups = 2, tiling.queries = 2 * kWarpgroupRows;

  const rules::Band& band = problem.mask.band;
  const int queries = typical_queries(problem);
  // Packed heads waste less beside the edges of a mask.
  const bool has_long_rows =
      !problem.is_sparse() && queries >= 1024 && greater(band.left, band.right) >= 1024;
  const bool is_brief =
      busiest_load(problem, device, {Owner::queries, tiling.queries, 0, 1, heads}) <= 16 * kWidestTile;
  const bool is_lean = groups > 2 ? heads == 1
                                  : problem.value_size > 64 && !is_brief &&
                                        (heads == 1 ? queries > kWarpgroupRows : has_long_rows);
  tiling.splits = can_split && (!is_lean || needs_parts || has_cache(problem));
  if (!tiling.splits) tiling.packed_heads = 1;
}

/// A tile that straddles blocks is visited for any of them.
void fit_to_blocks(ForwardTiling& tiling, const core::Problem& problem) {
  tiling.keys = static_cast<int>(std::bit_floor(static_cast<unsigned>(tiling.keys)));
  if (!problem.has(Features::block_lists)) return;
  const rules::BlockGrid& grid = problem.mask.block_lists.grid;
  tiling.keys = std::gcd<int>(tiling.keys, int{grid.keys});
  tiling.skips_cells = tiling.packed_heads == 1 && grid.queries % tiling.queries != 0;
}

int producer_warps(const Tiling& tiling, const core::Problem& problem) {
  // Helpers that convert cannot load too.
  if (tiling.gathers) return problem.has(Features::fp8_cache) ? 2 : 4;
  const int boxes = tiling.keys / std::gcd(problem.pages.page_size, tiling.keys);
  return problem.pages.given() && boxes % 2 == 0 ? 2 : 1;
}

/// Takes that many more bytes of shared memory, if they are left.
bool spend(const Tiling& tiling, Footprint& bytes, int more) {
  bytes.other += more;
  const bool is_left = fits(tiling, bytes);
  if (!is_left) bytes.other -= more;
  return is_left;
}

/// Takes room for the result, or else for half of a wide one. Returns how many channels that holds.
int spend_on_result(const Tiling& tiling, Footprint& bytes, const core::ForwardProblem& problem) {
  if (tiling.packed_heads > 1 || core::size_of(problem.out.dtype) != 2) return 0;
  const auto take = [&](int channels) { return spend(tiling, bytes, tiling.queries * row_bytes(channels)); };
  const int value = compiled_size(problem.value_size);
  if (take(value)) return value;
  const int half = round_up(value / 2, 64);
  return value >= 128 && take(half) ? half : 0;
}

/// Chooses the width of a tile, and returns its footprint.
Footprint size_for_fp8(ForwardTiling& tiling, const core::ForwardProblem& problem) {
  using foveal::sm90::kChannelsOfOnes, foveal::sm90::kTransposedStages;
  const int head = compiled_head_size(problem, tiling);
  const int value = compiled_size(problem.value_size);
  const auto bytes_of = [&](int columns) { return shared_row_bytes(columns, problem.q.dtype); };
  // V arrives in half as many stages as K.
  const Footprint bytes{bytes_of(head), bytes_of(head) + bytes_of(value) / 2, staged_bias_bytes(problem),
                        kTransposedStages * (value + kChannelsOfOnes) * kWidestTile};
  // Other score terms need registers of their own.
  tiling.keys = value > 192 && !is_plain(problem) ? 96 : kWidestTile;
  fit(tiling, bytes);
  tiling.keys = tiling.keys / 32 * 32;
  if (problem.has(kBlockMasks)) fit_to_blocks(tiling, problem);
  return bytes;
}

void choose_for_fp8(ForwardTiling& tiling, const core::ForwardProblem& problem) {
  Footprint bytes = size_for_fp8(tiling, problem);
  const int size = greater(problem.head_size, problem.value_size);
  const bool is_tall = tiling.queries > 2 * kWarpgroupRows;
  tiling.producer_warps = producer_warps(tiling, problem);
  tiling.in_turn = tiling.skips_cells || is_tall || problem.value_size > 128;
  tiling.ping_pong = tiling.in_turn && !tiling.skips_cells;
  tiling.skips_steps = is_tall && problem.mask.band.limited();
  tiling.queries_in_registers = is_plain(problem) && !problem.is_sparse() && size <= 128;
  if (!tiling.queries_in_registers) deepen(tiling, &Tiling::owned_stages, bytes);
  deepen(tiling, &Tiling::streamed_stages, bytes);
  tiling.staged_channels = spend_on_result(tiling, bytes, problem);
}

}  // namespace

bool multiplies_fp8(const core::Problem& problem) {
  // Dropout would come between P and its row sums, and the same bits in decode need the same P there.
  return problem.has(Features::fp8_queries) && !problem.has(Features::dropout | Features::batch_invariant);
}

ForwardTiling choose_forward_tiling(const core::ForwardProblem& problem, const DeviceInfo& device,
                                    bool gathers) {
  const int head = compiled_size(problem.head_size);
  const int value = compiled_size(problem.value_size);
  ForwardTiling tiling;
  tiling.shares_tiles = can_share_tiles(problem);
  tiling.gathers = gathers;
  tiling.has_helpers = gathers || problem.has(Features::fp8_cache);
  tiling.chunks = sums_in_chunks(problem);
  tiling.fp8_products = multiplies_fp8(problem);
  choose_rows(tiling, problem, device);
  if (tiling.fp8_products) {
    choose_for_fp8(tiling, problem);
    return tiling;
  }
  const int groups = tiling.queries / kWarpgroupRows;
  // Chunks need the same width of tile with helpers and without.
  const int registers =
      tile_registers(groups) - (tiling.has_helpers || (tiling.chunks && groups == 2) ? 16 : 0);
  Footprint bytes{row_bytes(head), row_bytes(head) + row_bytes(value), staged_bias_bytes(problem)};
  if (problem.has(Features::fp8_cache)) {
    bytes.streamed_row += shared_row_bytes(head, problem.k.dtype) + shared_row_bytes(value, problem.v.dtype);
  }

  // A key costs half a register for its score and a quarter for its P.
  tiling.keys = lesser((registers - value / 2) * 4 / 3, kWidestTile) / 16 * 16;
  // A lone stage of an fp32 bias takes longer to refill than the softmax lasts.
  fit(tiling, bytes, bytes.staged_bias == sizeof(float) ? 2 : 1);
  if (problem.has(kBlockMasks)) fit_to_blocks(tiling, problem);
  // Wide heads gain more from tiles that divide the usual lengths than from 16 more keys.
  if (value > 128 && tiling.keys > 64) tiling.keys = tiling.keys / 32 * 32;
  tiling.producer_warps = producer_warps(tiling, problem);
  tiling.queries_in_registers = !problem.has(Features::mask_function | Features::dense_mask) &&
                                is_plain(problem) && !tiling.skips_cells &&
                                tiling.keys * 3 / 4 + value / 2 + head / 4 <= registers;

  // What is left of shared memory is spent in the order of its worth.
  tiling.stages_chunks = tiling.chunks && spend(tiling, bytes, tiling.queries * value * int{sizeof(float)});
  if (problem.has(Features::block_lists) && tiling.keys < kWidestTile)
    deepen(tiling, &Tiling::streamed_stages, bytes);
  if (!tiling.queries_in_registers || head <= 64) deepen(tiling, &Tiling::owned_stages, bytes);
  tiling.staged_channels = spend_on_result(tiling, bytes, problem);
  if (groups > 2) deepen(tiling, &Tiling::streamed_stages, bytes);

  tiling.in_turn = tiling.skips_cells;
  tiling.ping_pong = !tiling.in_turn;
  // Random bits fill the wait for the ping-pong. And a mask's reads of shared memory would queue
  // behind the products, which matters where most steps have some.
  tiling.prepares_early = problem.has(Features::dropout | Features::dense_mask | Features::mask_function);
  tiling.skips_steps = groups > 2 && problem.mask.band.limited() && !tiling.chunks;
  return tiling;
}

}  // namespace foveal::cuda::sm90
