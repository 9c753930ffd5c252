#include "cuda/sm90/tiling.h"

#include "cuda/tune.h"
#include "kernels/sm90/params.h"

namespace foveal::cuda::sm90 {
namespace {

using foveal::sm90::kStreamedStages;

/// What is left for tiles beside the barriers and the work queue.
constexpr int kTileBudget = foveal::sm90::kSharedBytes - 768;
/// A thread's registers that its tiles may fill, with two consumer warpgroups and with three.
constexpr int kTileRegisters = 192;
constexpr int kTileRegistersOfThree = 128;

/// One row of a tile in shared memory, which holds whole panels of 64 columns.
int row_bytes(int columns) { return 2 * round_up(columns, 64); }

struct Footprint {
  int owned_row;
  int streamed_row;
  bool staged_bias;
  int other = 0;
};

/// Spends what two streamed stages leave: on the bias first, then on a second stage for the owned tiles, which
/// hides the gap between items. Returns whether the least that is needed fits.
bool choose_stages(Tiling& tiling, const Footprint& bytes) {
  const int owned = tiling.owned_rows() * bytes.owned_row;
  const int terms = tiling.owner == Owner::keys ? static_cast<int>(query_terms_bytes(tiling.queries)) : 0;
  const int bias = tiling.queries * row_bytes(tiling.keys);
  int spare = kTileBudget - bytes.other - owned - kStreamedStages * (tiling.streamed_rows() * bytes.streamed_row + terms);
  tiling.bias_stages = bytes.staged_bias ? clamped(spare / bias, 1, 2) : 0;
  spare -= tiling.bias_stages * bias;
  tiling.owned_stages = spare >= owned ? 2 : 1;
  return spare >= 0;
}

/// Narrows the streamed tile until everything fits in shared memory.
void fit(Tiling& tiling, const Footprint& bytes) {
  int& streamed = tiling.owner == Owner::keys ? tiling.queries : tiling.keys;
  while (!choose_stages(tiling, bytes)) streamed -= 16;
}

int typical_queries(const core::Problem& problem) {
  const rules::Layout& layout = problem.sequences.queries;
  const int mean = layout.rows / greater(problem.sequences.batch_size, 1);
  return layout.packed() ? lesser(problem.likely_queries, mean) : problem.likely_queries;
}

/// These hold a value for each score besides the score itself, which costs registers.
bool has_wide_terms(const core::Problem& problem) { return problem.score.softcap != 0 || has_bias(problem); }

}  // namespace

std::optional<int> staged_bias(const core::Problem& problem) {
  for (int i = 0; i < 2; ++i) {
    const core::InputGrid& bias = problem.bias[i];
    if (bias.given && bias.dtype != DType::float32 && bias.strides.query != 0 && bias.strides.key != 0) return i;
  }
  return std::nullopt;
}

ForwardTiling choose_forward_tiling(const core::Problem& problem) {
  const int head = compiled_size(problem.head_size);
  const int value = compiled_size(problem.value_size);
  // At small head sizes the softmax outlasts the products, and a third warpgroup fills the gaps.
  const bool plain = folds_scale(problem) && !problem.dropout.given() && !is_sparse(problem);
  const bool three_groups = head <= 64 && value <= 64 && plain && typical_queries(problem) >= 2048;
  const int registers = three_groups ? kTileRegistersOfThree : kTileRegisters;

  ForwardTiling tiling;
  tiling.queries = three_groups ? 192 : 128;
  // A key costs half a register for its score and a quarter for its weight.
  tiling.keys = tune("T_FK", lesser((registers - value / 2) * 4 / 3, 128) / 16 * 16);
  fit(tiling, {row_bytes(head), row_bytes(head) + row_bytes(value), staged_bias(problem).has_value()});
  tiling.queries_in_registers =
      tune("T_QREG", !has_wide_terms(problem) && tiling.keys * 3 / 4 + value / 2 + head / 4 <= registers);
  if (tiling.queries_in_registers) tiling.owned_stages = 1;
  // Measured: between these sizes, one warpgroup's softmax fits under the other's products unaided.
  const bool balanced = value > 64 && value <= 128 && plain;
  tiling.takes_turns = tune("T_TURNS", !balanced);
  tiling.overlaps_exponentials = tune("T_OVERLAP", !balanced);
  return tiling;
}

BackwardTiling choose_backward_tiling(const core::Problem& problem) {
  const int head = row_bytes(problem.head_size);
  const int value = row_bytes(problem.value_size);
  const Footprint bytes{head + value, head + value, staged_bias(problem).has_value()};
  const bool narrow = head + value == 2 * row_bytes(64);
  const bool wide_terms = has_wide_terms(problem);

  BackwardTiling tiling;
  tiling.grad_k = {{.owner = Owner::keys, .queries = narrow && !wide_terms ? 128 : 64, .keys = 128}};
  if (problem.deterministic) {
    tiling.reason = "dQ has a kernel of its own, to be deterministic";
  } else if (head != value || head > row_bytes(128) || (narrow && wide_terms)) {
    tiling.reason = "dQ has a kernel of its own, for want of registers at these head sizes";
  } else if (tune("T_SPLIT", typical_queries(problem) < 512)) {
    tiling.reason = "dQ has a kernel of its own, since short sequences would not repay an fp32 buffer";
  } else {
    tiling.reason = "one kernel computes all gradients, and adds up dQ in fp32";
    Footprint fused = bytes;
    fused.other = 2 * tiling.grad_k.keys * row_bytes(tiling.grad_k.queries) + static_cast<int>(sizeof(GradQSums));
    choose_stages(tiling.grad_k, fused);
    return tiling;
  }

  fit(tiling.grad_k, bytes);
  // dK and dV take half a register for each channel, and a query one for its score and its gradient.
  const int channels = compiled_size(problem.head_size) + compiled_size(problem.value_size);
  if (channels / 2 + tiling.grad_k.queries > kTileRegisters) {
    tiling.grad_v = tiling.grad_k;
    choose_stages(*tiling.grad_v, {head, bytes.streamed_row, bytes.staged_bias});
  }
  const bool roomy = head <= row_bytes(128) && value <= row_bytes(128) && !wide_terms;
  tiling.grad_q = Tiling{{.owner = Owner::queries, .queries = 128, .keys = roomy ? 128 : 64}};
  fit(*tiling.grad_q, bytes);
  return tiling;
}

}  // namespace foveal::cuda::sm90
