#include "cuda/sm90/tiling.h"

#include "cuda/tune.h"
#include "kernels/sm90/params.h"

namespace foveal::cuda::sm90 {
namespace {

/// What is left for tiles beside barriers, the work queue and the queries' terms.
constexpr int kTileBudget = foveal::sm90::kSharedBytes - 3 * 1024;

/// One row of a tile in shared memory, which holds whole panels of 64 columns.
int row_bytes(int head_size) { return 2 * round_up(head_size, 64); }

struct Footprint {
  int owned_row;
  int streamed_row;
  int other = 0;
};

/// A second stage for the owned tiles comes first, since it hides the gap between items.
void choose_stages(Tiling& tiling, const Footprint& bytes, bool wants_second_owned) {
  const int owned = tiling.owned_rows() * bytes.owned_row;
  const int streamed = (tiling.owner == Owner::keys ? tiling.queries : tiling.keys) * bytes.streamed_row;
  const int budget = kTileBudget - bytes.other;
  tiling.owned_stages = tune("T_OWNED", wants_second_owned && 2 * owned + 2 * streamed <= budget ? 2 : 1);
  tiling.streamed_stages = lesser((budget - tiling.owned_stages * owned) / streamed, tune("T_STAGES", 2));
}

int typical_length(const rules::Sequences& sequences, const rules::Layout& layout, int hint) {
  return layout.packed() ? lesser(hint, layout.rows / greater(sequences.batch_size, 1)) : hint;
}

}  // namespace

ForwardTiling choose_forward_tiling(const core::Problem& problem, const DeviceInfo& /*device*/) {
  const int head = compiled_size(problem.head_size);
  const int value = compiled_size(problem.value_size);
  const int queries = typical_length(problem.sequences, problem.sequences.queries, problem.likely_queries);
  const Footprint bytes{.owned_row = row_bytes(head), .streamed_row = row_bytes(head) + row_bytes(value)};

  ForwardTiling tiling;
  tiling.queries = tune("T_FQ", head <= 64 && value <= 64 && queries >= 2048 ? 192 : 128);
  // The widest key tile for which two stages fit shared memory, and scores, weights and output fit registers.
  const int registers = tiling.queries == 192 ? 128 : 192;
  const int by_registers = (registers - value / 2) * 4 / 3;
  const int by_memory = (kTileBudget - tiling.queries * bytes.owned_row) / (2 * bytes.streamed_row);
  tiling.keys = tune("T_FK", lesser(lesser(by_registers, by_memory), 128) / 16 * 16);
  tiling.queries_in_registers = tune("T_QREG", tiling.keys * 3 / 4 + value / 2 + head / 4 <= registers);
  tiling.take_turns = tune("T_TURNS", value <= 128);
  choose_stages(tiling, bytes, !tiling.queries_in_registers);
  return tiling;
}

BackwardTiling choose_backward_tiling(const core::Problem& problem) {
  const int head = row_bytes(problem.head_size);
  const int value = row_bytes(problem.value_size);
  const int both = head + value;
  const int channels = compiled_size(problem.head_size) + compiled_size(problem.value_size);
  const int queries = typical_length(problem.sequences, problem.sequences.queries, problem.likely_queries);

  BackwardTiling tiling{.grad_k = {.owner = Owner::keys, .queries = tune("T_BQ", both <= 256 ? 128 : both <= 768 ? 64 : 48), .keys = 128}};
  if (problem.deterministic) {
    tiling.reason = "dQ has a kernel of its own, to be deterministic";
  } else if (head != value || head > 256) {
    tiling.reason = "dQ has a kernel of its own at these head sizes";
  } else if (tune("T_SPLIT", queries < 256)) {
    tiling.reason = "dQ has a kernel of its own, since short sequences would not repay an fp32 buffer";
  } else {
    tiling.reason = "one kernel computes all gradients, and adds up dQ in fp32";
    const int exchange = 2 * tiling.grad_k.keys * row_bytes(tiling.grad_k.queries);
    choose_stages(tiling.grad_k, {both, both, exchange + static_cast<int>(sizeof(GradQSums))}, true);
    return tiling;
  }

  choose_stages(tiling.grad_k, {both, both}, true);
  if (channels > 256) {
    tiling.grad_v = tiling.grad_k;
    choose_stages(*tiling.grad_v, {head, both}, true);
  }
  tiling.grad_q = Tiling{.queries = 128, .keys = tune("T_BK", head <= 256 && both <= 512 ? 128 : both <= 768 ? 64 : 48)};
  choose_stages(*tiling.grad_q, {both, both}, true);
  return tiling;
}

}  // namespace foveal::cuda::sm90
