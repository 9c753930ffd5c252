#include "cuda/families/sm80/tiling.h"

#include "cuda/plan/backward/bias_gradients.h"
#include "cuda/plan/cost.h"
#include "kernels/families/sm80/params.h"

namespace foveal::cuda::sm80 {
namespace {

/// The bytes of shared memory that a kernel needs for each row, and besides.
struct Footprint {
  int owned_row;
  int streamed_row;
  int other = 0;
};

int element_bytes(const core::Problem& problem) { return static_cast<int>(core::size_of(problem.element())); }

int head_bytes(const core::Problem& problem) {
  return shared_row_bytes(problem.head_size, problem.element());
}

int both_bytes(const core::Problem& problem) {
  return head_bytes(problem) + shared_row_bytes(problem.value_size, problem.element());
}

/// fp32 takes more registers too, since its factors are split.
bool is_lean(const core::Problem& problem) {
  return problem.q.dtype != DType::float32 && has_lean_scores(problem);
}

/// Fills in what follows from the tile shape and the stages, and tells whether they fit.
bool fits(Tiling& tiling, const Footprint& bytes, const DeviceInfo& device) {
  const int terms = tiling.owner == Owner::keys ? static_cast<int>(query_terms_bytes(tiling.queries)) : 0;
  const int owned = tiling.stages_owned ? tiling.owned_rows() * bytes.owned_row : 0;
  const int streamed = tiling.stages * (tiling.streamed_rows() * bytes.streamed_row + terms);
  tiling.shared_bytes = round_up(owned + streamed + bytes.other + foveal::sm80::kControlBytes, 1024);
  tiling.blocks_per_sm =
      lesser(device.blocks_that_fit(tiling.shared_bytes), tiling.resident_threads / tiling.threads());
  return tiling.blocks_per_sm > 0;
}

/// Gives things up, the least valuable first, until the tiles fit.
Tiling shrunk_to_fit(Tiling tiling, const Footprint& bytes, const DeviceInfo& device) {
  int& owned = tiling.owner == Owner::keys ? tiling.keys : tiling.queries;
  int& streamed = tiling.owner == Owner::keys ? tiling.queries : tiling.keys;
  const int wanted = streamed;
  const auto too_large = [&] { return !fits(tiling, bytes, device); };
  if (too_large()) streamed = lesser(streamed, 32);
  // Four warps alone leave the tensor cores idle much of the time.
  if (too_large()) streamed = 16;
  if (too_large()) owned = 64, streamed = lesser(wanted, 32), tiling.strips = 1;
  if (too_large()) tiling.stages = 1;
  if (too_large()) streamed = 16;
  if (too_large()) tiling.stages_owned = false;
  fits(tiling, bytes, device);
  return tiling;
}

/// The kernel that computes all three gradients, if GradQSums and the registers allow it.
std::optional<Tiling> fused_tiling(const core::BackwardProblem& problem, const DeviceInfo& device) {
  const int size = greater(problem.head_size, problem.value_size);
  if (problem.has(Features::deterministic) || sums_along_rows(problem) || size > kMostChannels)
    return std::nullopt;
  const int queries = size <= GradQSums::kColumns && is_lean(problem) ? 128 : 64;
  // Every packed sequence may cost a tile of sums, even an empty one.
  if (problem.sequences.queries.packed() && typical_queries(problem) < queries / 2) return std::nullopt;
  // dK and dV take 128 registers, or half as many beside fp32's split factors.
  const int most_keys = (size <= 128 ? 256 : 128) / element_bytes(problem);
  for (int keys = most_keys; keys >= lesser(most_keys, 64); keys /= 2) {
    Tiling tiling{{.owner = Owner::keys, .queries = queries, .keys = keys}};
    tiling.strips = keys == 128 ? 2 : 1;
    tiling.warps_on_strip = keys == 32 ? 4 : 2;
    const int scores_bytes = 2 * keys * shared_row_bytes(queries, problem.element());
    for (; tiling.stages > 0; --tiling.stages) {
      if (fits(tiling, {both_bytes(problem), both_bytes(problem), scores_bytes}, device)) return tiling;
    }
  }
  return std::nullopt;
}

}  // namespace

Tiling choose_forward_tiling(const core::Problem& problem, const DeviceInfo& device) {
  Tiling tiling{{.owner = Owner::queries, .queries = 128, .keys = 128 / element_bytes(problem)}};
  // Two strips share each read of shared memory, which is what limits one.
  if (problem.value_size <= 128 && is_lean(problem) && !problem.dropout.given()) tiling.strips = 2;
  // Narrow heads leave registers for a third block, whose products fill the others' long softmax.
  if (tiling.strips == 2 && greater(problem.head_size, problem.value_size) <= 64)
    tiling.resident_threads = 384;
  // The keys' scales need less, but the tiles behind them are aligned.
  const int scale_bytes = problem.has(Features::token_scales) ? 1024 : 0;
  const Footprint bytes{head_bytes(problem), both_bytes(problem), scale_bytes};
  tiling = shrunk_to_fit(tiling, bytes, device);
  if (tiling.stages_owned) tiling.packed_heads = packable_heads(problem);
  tiling.chunks = sums_in_chunks(problem);
  // It then decodes too, where a lower tile wastes less. A row's bits depend only on the width.
  if (tiling.chunks && i64{typical_queries(problem)} * tiling.packed_heads <= 64) {
    tiling.queries = 64, tiling.strips = 1;
    fits(tiling, bytes, device);
  }
  return tiling;
}

BackwardTiling choose_backward_tiling(const core::BackwardProblem& problem, const DeviceInfo& device) {
  if (const std::optional<Tiling> fused = fused_tiling(problem, device)) return {*fused};
  const bool wide = problem.head_size + problem.value_size > 128;
  const int streamed = (wide && !is_lean(problem) ? 64 : 128) / element_bytes(problem);
  const Footprint bytes{both_bytes(problem), both_bytes(problem)};
  return {shrunk_to_fit({{.owner = Owner::keys, .queries = streamed, .keys = 128}}, bytes, device),
          shrunk_to_fit({{.owner = Owner::queries, .queries = 128, .keys = streamed}}, bytes, device)};
}

}  // namespace foveal::cuda::sm80
