#include "cuda/sm90/tiling.h"

#include <cstdlib>

#include "cuda/bias_gradients.h"
#include "kernels/sm90/params.h"

namespace foveal::cuda::sm90 {
namespace {

/// What is left for tiles beside the barriers and the work queue.
constexpr int kTileBudget = foveal::sm90::kSharedBytes - 768;
/// A thread's registers that its tiles may fill, with two consumer warpgroups and with three.
constexpr int kTileRegisters = 192;
constexpr int kTileRegistersOfThree = 128;

int row_bytes(int columns) { return shared_row_bytes(columns, DType::float16); }

struct Footprint {
  int owned_row;
  int streamed_row;
  bool staged_bias;
  int other = 0;
};

/// Shared memory left over with the tiling's present stages; negative if they do not fit.
int spare_bytes(const Tiling& tiling, const Footprint& bytes) {
  const int terms = tiling.owner == Owner::keys ? static_cast<int>(query_terms_bytes(tiling.queries)) : 0;
  return kTileBudget - bytes.other - tiling.owned_stages * tiling.owned_rows() * bytes.owned_row -
         foveal::sm90::kStreamedStages * (tiling.streamed_rows() * bytes.streamed_row + terms) -
         tiling.bias_stages * tiling.queries * row_bytes(tiling.keys);
}

/// Narrows the streamed tile until the fewest stages fit. Spends what is left on the bias, and then on a
/// second stage for the owned tiles, which hides the gap between items.
void fit(Tiling& tiling, const Footprint& bytes) {
  tiling.owned_stages = 1;
  tiling.bias_stages = bytes.staged_bias ? 1 : 0;
  int& streamed = tiling.owner == Owner::keys ? tiling.queries : tiling.keys;
  while (spare_bytes(tiling, bytes) < 0) streamed -= 16;
  for (int* stages : {&tiling.bias_stages, &tiling.owned_stages}) {
    *stages *= 2;
    if (spare_bytes(tiling, bytes) < 0) *stages /= 2;
  }
}

int typical_queries(const core::Problem& problem) {
  const rules::Layout& layout = problem.sequences.queries;
  const int mean = layout.rows / greater(problem.sequences.batch_size, 1);
  return layout.packed() ? lesser(problem.likely_queries, mean) : problem.likely_queries;
}

/// These hold a value for each score besides the score itself, which costs registers.
bool has_wide_terms(const core::Problem& problem) { return problem.score.softcap != 0 || has_bias(problem); }

/// Whether a score needs no work beyond the softmax's.
bool is_plain(const core::Problem& problem) {
  return folds_scale(problem) && problem.score.alibi == rules::Alibi::none && !problem.dropout.given();
}

/// At small head sizes the softmax outlasts the products, and a third warpgroup fills the gaps. It gains
/// about a sixth, which its taller tiles must not lose again on rows past the end or along a mask's edge.
bool suits_three_groups(const core::Problem& problem) {
  if (problem.head_size > 64 || problem.value_size > 64 || !is_plain(problem) || is_sparse(problem))
    return false;
  if (problem.batch_invariant) return false;
  const i64 queries = typical_queries(problem);
  const rules::Band& band = problem.band;
  if (band.limited()) return lesser(queries, greater(band.left, band.right)) >= 2048;
  return 6 * round_up<i64>(queries, 192) <= 7 * round_up<i64>(queries, 128);
}

/// Whether summing dQ through memory would cost more than the two products that it saves.
bool is_short(const core::Problem& problem) {
  return typical_queries(problem) <= (problem.band.limited() ? 1024 : 512);
}

}  // namespace

std::optional<int> staged_bias(const core::Problem& problem) {
  for (int i = 0; i < 2; ++i) {
    const core::InputGrid& bias = problem.bias[i];
    if (!bias.given || bias.dtype == DType::float32 || bias.strides.query == 0 || bias.strides.key == 0)
      continue;
    // Staging may take a copy, which would expand a view whose rows overlap, such as a Toeplitz matrix.
    const i64 long_stride = greater(std::abs(bias.strides.query), std::abs(bias.strides.key));
    if (long_stride >= lesser(bias.shape.queries, bias.shape.keys)) return i;
  }
  return std::nullopt;
}

ForwardTiling choose_forward_tiling(const core::Problem& problem) {
  const int head = compiled_size(problem.head_size);
  const int value = compiled_size(problem.value_size);
  const bool three_groups = suits_three_groups(problem);
  const int registers = three_groups ? kTileRegistersOfThree : kTileRegisters;

  ForwardTiling tiling;
  tiling.queries = three_groups ? 192 : 128;
  // A key costs half a register for its score and a quarter for its weight.
  tiling.keys = lesser((registers - value / 2) * 4 / 3, 128) / 16 * 16;
  fit(tiling, {row_bytes(head), row_bytes(head) + row_bytes(value), staged_bias(problem).has_value()});
  tiling.queries_in_registers = is_plain(problem) && tiling.keys * 3 / 4 + value / 2 + head / 4 <= registers;
  if (tiling.queries_in_registers) tiling.owned_stages = 1;
  // Both by measurement. Near head size 128, a plain softmax fits under the other group's products unaided.
  tiling.takes_turns = value <= 64 || value > 128 || !is_plain(problem);
  tiling.overlaps_exponentials = value > 128;
  return tiling;
}

BackwardTiling choose_backward_tiling(const core::BackwardProblem& problem) {
  const int head = row_bytes(problem.head_size);
  const int value = row_bytes(problem.value_size);
  const Footprint bytes{head + value, head + value, staged_bias(problem).has_value()};
  const bool narrow = head + value == 2 * row_bytes(64);
  const bool wide_terms = has_wide_terms(problem);

  BackwardTiling tiling;
  tiling.grad_k = {{.owner = Owner::keys, .queries = narrow && !wide_terms ? 128 : 64, .keys = 128}};
  tiling.early_terms = !narrow && is_plain(problem);
  if (problem.deterministic) {
    tiling.reason = "dQ has a kernel of its own, to be deterministic";
  } else if (needs_row_sums(problem)) {
    tiling.reason = "dQ has a kernel of its own, which also sums the gradient of a bias beside a sink";
  } else if (head != value || head > row_bytes(128) || (narrow && wide_terms)) {
    tiling.reason = "dQ has a kernel of its own, for want of registers at these head sizes";
  } else if (is_short(problem)) {
    tiling.reason = "dQ has a kernel of its own, since short sequences would not repay an fp32 buffer";
  } else {
    tiling.reason = "one kernel computes all gradients, and adds up dQ in fp32";
    Footprint fused = bytes;
    fused.other =
        2 * tiling.grad_k.keys * row_bytes(tiling.grad_k.queries) + static_cast<int>(sizeof(GradQSums));
    fit(tiling.grad_k, fused);
    tiling.grad_k.overlaps_exponentials = !narrow && is_plain(problem);
    return tiling;
  }

  fit(tiling.grad_k, bytes);
  tiling.grad_k.overlaps_exponentials = narrow;
  // dK and dV take half a register for each channel, and a query one for its score and its gradient.
  const int channels = compiled_size(problem.head_size) + compiled_size(problem.value_size);
  if (channels / 2 + tiling.grad_k.queries > kTileRegisters) {
    tiling.grad_v = tiling.grad_k;
    fit(*tiling.grad_v, {head, bytes.streamed_row, bytes.staged_bias});
  }
  const bool roomy = head <= row_bytes(128) && value <= row_bytes(128) && !wide_terms;
  tiling.grad_q = Tiling{{.owner = Owner::queries, .queries = 128, .keys = roomy ? 128 : 64}};
  fit(*tiling.grad_q, bytes);
  return tiling;
}

}  // namespace foveal::cuda::sm90
