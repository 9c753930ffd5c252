#include "cuda/families/sm90/wide/tiling.h"

#include "kernels/families/sm90/wide/params.h"

namespace foveal::cuda::sm90::wide {
namespace {

namespace kernels = foveal::sm90::wide;

/// Bytes of shared memory for a row of each tile, or 0 if there is no such tile.
struct RowBytes {
  int owned;
  int of_scores;
  int of_values;
};

/// Besides those tiles, the leader hands over one of weights, or two to scatter.
bool fits(const WideTiling& tiling, const RowBytes& bytes, int handed_over = 1) {
  const int owned = bytes.owned - (tiling.holds_values ? row_bytes(kernels::kHeldChannels) : 0);
  const int streamed = tiling.score_stages * bytes.of_scores + tiling.value_stages * bytes.of_values;
  return kWarpgroupRows * (owned + handed_over * row_bytes(kWarpgroupRows)) +
             tiling.streamed_rows() * streamed <=
         foveal::sm90::kSharedBytes - kernels::kControlBytes;
}

/// The factor of the scores keeps its second stage longest, since it is in use for more of a step.
void drop_stages(WideTiling& tiling, const RowBytes& bytes) {
  if (!fits(tiling, bytes)) tiling.value_stages = 1;
  if (!fits(tiling, bytes)) tiling.score_stages = 1;
}

WideTiling square_tiling(const core::Problem& problem, Owner owner, bool gathers) {
  WideTiling tiling{{{.owner = owner, .queries = kWarpgroupRows, .keys = kWarpgroupRows}}};
  tiling.gathers = gathers;
  tiling.has_helpers = problem.has(Features::fp8_cache | Features::mixed_keys);
  tiling.producer_warps = tiling.has_helpers ? 4 : gathers ? 2 : 1;
  tiling.names_keys = problem.has(Features::key_indices);
  if (tiling.names_keys) {
    // A tile's heads share a list, and all tiles have as many.
    const int group = greater(problem.group_size(), 1);
    tiling.packed_heads = lesser(group, kWarpgroupRows);
    while (group % tiling.packed_heads != 0) --tiling.packed_heads;
  }
  return tiling;
}

}  // namespace

void WideTiling::describe(KernelConfig& config, const core::Problem& problem) const {
  config.type("Cached", problem.k.dtype)
      .flag("kGathers", gathers)
      .number("kPieceBytes", piece_bytes)
      .flag("kValuesAreKeys", problem.values_are_keys())
      .number("kScoreStages", score_stages)
      .number("kValueStages", value_stages);
}

WideTiling choose_forward_tiling(const core::Problem& problem, bool gathers) {
  WideTiling tiling = square_tiling(problem, Owner::queries, gathers);
  if (!tiling.names_keys) tiling.packed_heads = packable_heads(problem);
  // Pages come in many small boxes.
  if (!gathers && problem.pages.given() && problem.pages.page_size % tiling.keys != 0)
    tiling.producer_warps = 2;
  const int head = row_bytes(problem.head_size);
  drop_stages(tiling, {head, head, problem.values_are_keys() ? 0 : row_bytes(problem.value_size)});
  return tiling;
}

WideTiling choose_backward_tiling(const core::Problem& problem, Gradient gradient) {
  const bool owns_keys = gradient != Gradient::q;
  WideTiling tiling =
      square_tiling(problem, owns_keys ? Owner::keys : Owner::queries, problem.has(Features::key_indices));
  const int head = row_bytes(problem.head_size);
  const int value = row_bytes(problem.value_size);
  const int of_v = problem.values_are_keys() ? 0 : value;
  const RowBytes bytes = owns_keys ? RowBytes{head + of_v, head, value} : RowBytes{head + value, head, of_v};
  if (tiling.names_keys) {
    tiling.score_stages = fits(tiling, bytes, 2) ? 2 : 1;
    return tiling;
  }

  // A step of 32 rows reads shared memory half as much again, but waiting for a lone stage costs more. The
  // steps decide the bits, so they do not depend on whether V is a view.
  WideTiling least = tiling;
  least.value_stages = 1;
  if (!fits(least, {head + value, head, value})) (owns_keys ? tiling.queries : tiling.keys) /= 2;
  if (gradient == Gradient::v) {
    drop_stages(tiling, {head, head, value});
    return tiling;
  }
  least = tiling;
  least.value_stages = 1;
  if (!fits(least, bytes) && problem.value_size % kernels::kHeldChannels == 0) {
    least.holds_values = true;
    if (fits(least, bytes)) return least;
  }
  drop_stages(tiling, bytes);
  return tiling;
}

}  // namespace foveal::cuda::sm90::wide
