#include "cuda/families/sm90/backward_tiling.h"

#include "cuda/plan/backward/bias_gradients.h"
#include "cuda/plan/cost.h"
#include "kernels/backward/workspace.h"

namespace foveal::cuda::sm90 {
namespace {

/// A second stage for the owned tiles hides the gap between items.
Tiling fitted(const TileShape& shape, const Footprint& bytes) {
  Tiling tiling{shape};
  fit(tiling, bytes);
  deepen(tiling, &Tiling::owned_stages, bytes);
  return tiling;
}

/// Whether summing dQ through memory would cost more than the two products that it saves. Its sums cost a
/// trip for each query, and its last step a wait for each tile of keys.
bool is_short(const core::Problem& problem, const DeviceInfo& device) {
  const i64 queries = typical_queries(problem);
  // Ragged batches are nearly always of self-attention.
  const i64 keys = problem.sequences.queries.ragged() ? queries : typical_keys(problem);
  const i64 sums = i64{problem.sequences.batch_size} * problem.query_heads * queries;
  const bool sums_leave_l2 = sums > device.usable_l2_bytes() / (i64{2} * row_bytes(problem.head_size));
  const i64 longest_square = problem.mask.band.limited() && sums_leave_l2 ? 1024 : 512;
  // A window sees as many keys as the mean query of a causal sequence that is twice as long.
  return 2 * band_width(problem) <= longest_square || 2 * queries * keys <= longest_square * (queries + keys);
}

/// See FusedPassState. The fused passes need sequences that are worked through in order. The spare warps
/// take as many groups as the products leave them time for.
std::optional<int> groups_preprocessed_first(const core::Problem& problem, const DeviceInfo& device,
                                             int tile_keys) {
  if (problem.sequences.ragged() || problem.is_sparse() || problem.query_heads == 0) return std::nullopt;
  const i64 keys = problem.sequences.keys.rows;
  const rules::Band& band = problem.mask.band;
  const i64 reach = lesser(band.left, keys / 2) + lesser(band.right, keys / 2) + 1;
  if (reach < 512 || problem.sequences.queries.rows < 384) return std::nullopt;
  const i64 groups = i64{problem.sequences.batch_size} * problem.key_heads;
  // Three rounds of items give the spare warps their lead.
  const i64 lead = ceil_div<i64>(3LL * device.sm_count, ceil_div<i64>(keys, tile_keys));
  if (2 * lead > groups) return std::nullopt;
  // They preprocess a query in the time that its products with this many keys take. Fitted to reaches up to
  // 1,024.
  constexpr i64 kKeysForEachQuery = 1700;
  return static_cast<int>(greater(lead, groups - groups * reach / kKeysForEachQuery));
}

Footprint footprint(const core::Problem& problem) {
  const int both = row_bytes(problem.head_size) + row_bytes(problem.value_size);
  return {both, both, staged_bias_bytes(problem)};
}

bool is_narrow(const core::Problem& problem) { return greater(problem.head_size, problem.value_size) <= 64; }

/// The dK/dV kernel's, where nothing else decides.
TileShape usual_shape(const core::Problem& problem) {
  return {.owner = Owner::keys,
          .queries = is_narrow(problem) && has_lean_scores(problem) ? 128 : 64,
          .keys = 128};
}

/// dK and dV take half a register for each channel, and a query one for its score and its gradient.
int room_for_queries(const core::Problem& problem) {
  return tile_registers(2) - (compiled_size(problem.head_size) + compiled_size(problem.value_size)) / 2;
}

/// A mask function needs those registers.
bool reads_terms_early(const core::Problem& problem) {
  return !is_narrow(problem) && is_plain(problem) && !problem.has(Features::mask_function);
}

/// Null if the dK/dV kernel should add up dQ too.
const char* why_not_fused(const core::BackwardProblem& problem, const DeviceInfo& device) {
  const int head = row_bytes(problem.head_size);
  if (problem.has(Features::deterministic)) return "dQ has a kernel of its own, to be deterministic";
  if (sums_along_rows(problem))
    return "dQ has a kernel of its own, which also sums along its rows for a learned tensor's gradient";
  if (head != row_bytes(problem.value_size) || head > row_bytes(128) ||
      (is_narrow(problem) && !has_lean_scores(problem)))
    return "dQ has a kernel of its own, for want of registers at these head sizes";
  if (is_short(problem, device))
    return "dQ has a kernel of its own, since short sequences would not repay an fp32 buffer";
  return nullptr;
}

BackwardTiling fused_tiling(const core::BackwardProblem& problem, const DeviceInfo& device) {
  const TileShape shape = usual_shape(problem);
  Footprint bytes = footprint(problem);
  bytes.other = 2 * shape.keys * row_bytes(shape.queries) + static_cast<int>(sizeof(GradQSums));
  BackwardTiling tiling{.grad_k = fitted(shape, bytes),
                        .overlaps_exponentials = !is_narrow(problem) && is_plain(problem),
                        .early_terms = reads_terms_early(problem),
                        .reason = "one kernel computes all gradients, and adds up dQ in fp32"};
  // At head size 128 the spare registers hold 32 channels, unless a mask needs them. Narrower heads have
  // more.
  if (tiling.early_terms && !problem.is_sparse())
    tiling.held_channels =
        lesser(32 + 2 * (room_for_queries(problem) - shape.queries), compiled_size(problem.value_size));
  if (!sums_bias_over_batch(problem))
    tiling.preprocessed_groups = groups_preprocessed_first(problem, device, shape.keys);
  return tiling;
}

/// With a dQ kernel.
BackwardTiling separate_tiling(const core::BackwardProblem& problem, const DeviceInfo& device) {
  TileShape shape = usual_shape(problem);
  // The gradient of the sinks looks for each sequence's own records.
  shape.shares_tiles = can_share_tiles(problem) && !problem.grad_sinks.given;
  BackwardTiling tiling{.overlaps_exponentials = is_narrow(problem) || is_plain(problem),
                        .early_terms = reads_terms_early(problem),
                        .shares_tiles = shape.shares_tiles && is_crowd_of_tiny(problem, device)};
  // Every packed sequence, even an empty one, may cost a record. Where most are tiny, so are the records.
  // Other short ones lose up to 9% by that, but a second size would be two more kernels to compile.
  if (problem.sequences.queries.packed() && is_short(problem, device)) shape.queries = 64;
  Footprint bytes = footprint(problem);
  if (room_for_queries(problem) < shape.queries) {
    if (room_for_queries(problem) >= 32 && has_lean_scores(problem)) {
      shape.queries = 32;
    } else {
      tiling.pairs_groups = true;
      shape.keys = 64;
      // Each step's fp32 scores pass from one group to the other.
      bytes.streamed_row += shape.keys * int{sizeof(float)};
    }
  }
  tiling.grad_k = fitted(shape, bytes);

  const bool roomy = greater(problem.head_size, problem.value_size) <= 128 && has_lean_scores(problem);
  tiling.grad_q = fitted(
      {.owner = Owner::queries, .queries = 128, .keys = roomy ? 128 : 64, .shares_tiles = shape.shares_tiles},
      footprint(problem));
  return tiling;
}

}  // namespace

BackwardTiling choose_backward_tiling(const core::BackwardProblem& problem, const DeviceInfo& device) {
  BackwardTiling tiling = separate_tiling(problem, device);
  tiling.reason = why_not_fused(problem, device);
  const bool fuses = tiling.reason == nullptr;
  tiling.can_store = stored::is_worth_trying(problem, tiling.grad_k, fuses);
  if (tiling.can_store) tiling.stored = stored::choose_tiling(problem, device, tiling.grad_k, fuses);
  if (!tiling.stored) return fuses ? fused_tiling(problem, device) : tiling;
  tiling.grad_q.reset();
  tiling.reason = "the dK/dV kernel stores dS, and dQ is one further product";
  return tiling;
}

}  // namespace foveal::cuda::sm90
