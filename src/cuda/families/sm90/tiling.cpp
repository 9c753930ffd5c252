#include "cuda/families/sm90/tiling.h"

namespace foveal::cuda::sm90 {
namespace {

/// What is left for tiles beside the barriers and the work queue.
constexpr int kTileBudget = foveal::sm90::kSharedBytes - 1024;

}  // namespace

bool fits(const Tiling& tiling, const Footprint& bytes) {
  const int terms = tiling.owner == Owner::keys ? static_cast<int>(query_terms_bytes(tiling.queries)) : 0;
  const int owned = tiling.owned_stages * tiling.owned_rows() * bytes.owned_row;
  const int streamed = tiling.streamed_stages * (tiling.streamed_rows() * bytes.streamed_row + terms);
  const int bias = tiling.bias_stages * tiling.queries * round_up(tiling.keys * bytes.staged_bias, 128);
  return owned + streamed + bias + bytes.other <= kTileBudget;
}

void fit(Tiling& tiling, const Footprint& bytes, int fewest_bias_stages) {
  tiling.owned_stages = 1;
  tiling.bias_stages = bytes.staged_bias > 0 ? fewest_bias_stages : 0;
  int& streamed = tiling.owner == Owner::keys ? tiling.queries : tiling.keys;
  while (!fits(tiling, bytes)) streamed -= 16;
  if (tiling.bias_stages == 1) deepen(tiling, &Tiling::bias_stages, bytes);
}

void deepen(Tiling& tiling, int Tiling::* stages, const Footprint& bytes) {
  tiling.*stages *= 2;
  if (!fits(tiling, bytes)) tiling.*stages /= 2;
}

std::optional<int> staged_bias(const core::Problem& problem) {
  for (int i = 0; i < 2; ++i) {
    const core::InputBroadcast& bias = problem.bias[i];
    // Staging may take a copy, which would expand a view whose rows overlap.
    if (bias.given && bias.strides.query != 0 && bias.strides.key != 0 && !core::rows_overlap(bias)) return i;
  }
  return std::nullopt;
}

bool is_plain(const core::Problem& problem) {
  return folds_scale(problem) && has_only(problem.features, kOnlyScaled - Features::dropout);
}

}  // namespace foveal::cuda::sm90
