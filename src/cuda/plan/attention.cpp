#include "cuda/plan/attention.h"

#include "cuda/plan/functions/layout.h"
#include "cuda/plan/functions/source.h"
#include "cuda/plan/sum_types.h"

namespace foveal::cuda {
namespace {

KernelConfig bias_config(const core::Problem& problem, const core::InputBroadcast& bias, const BiasUse& use) {
  KernelConfig config;
  config.flag("kGiven", bias.given).flag("kStaged", use.staged).flag("kSummed", use.sums.has_value());
  if (bias.given) {
    config.type("Element", bias.dtype)
        .flag("kVariesByQuery", bias.strides.query != 0)
        .flag("kVariesByKey", bias.strides.key != 0);
  }
  if (use.sums)
    config.flag("kSumsByQuery", use.sums->queries > 1)
        .type("Sum", sum_type(bias_sum_dtype(problem, *use.sums)));
  return config;
}

}  // namespace

int sharing_heads(const core::Problem& problem) {
  const bool expanded =
      problem.k.strides.head == 0 && problem.v.strides.head == 0 && !problem.has(Features::token_scales);
  return greater(expanded ? problem.query_heads : problem.group_size(), 1);
}

int packable_heads(const core::Problem& problem) {
  // An fp8 cache's scales differ even where its heads do not.
  const int heads =
      problem.has(Features::fp8_cache) ? greater(problem.group_size(), 1) : sharing_heads(problem);
  const bool countable = i64{problem.sequences.queries.rows} * heads <= rules::kMaxRows;
  const Features allowed = sums_in_chunks(problem) ? kPackable | Features::batch_invariant : kPackable;
  return has_only(problem.features, allowed) && problem.heads_alike() % heads == 0 && countable ? heads : 1;
}

bool should_pack_function(const core::Problem& problem, const TileShape& shape) {
  constexpr int kFewestUses = 4;
  return problem.has(Features::mask_function) && problem.heads_alike() == problem.query_heads &&
         problem.query_heads / shape.packed_heads >= kFewestUses;
}

bool can_share_tiles(const core::Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  const auto is_bare = [](const rules::Layout& layout) {
    return layout.packed() && !layout.starts.given() && !layout.lengths.given();
  };
  // Each query must see its own key, or some keys could be padding.
  const bool on_diagonal =
      (sequences.bottom_right || (!sequences.diagonals.given() && sequences.diagonal == 0)) &&
      sequences.origin.query == sequences.origin.key && problem.mask.band.left >= 0 &&
      problem.mask.band.right >= 0;
  return has_only(problem.features, kShareable) && is_bare(sequences.queries) && is_bare(sequences.keys) &&
         on_diagonal;
}

bool folds_scale(const core::Problem& problem) {
  const rules::ScoreTerms& score = problem.score;
  // Within these limits, neither multiplying by the scale nor dividing ALiBi's slopes by it leaves fp32's
  // range.
  return score.scale > 1e-12F && score.scale < 1e12F &&
         has_only(problem.features, kOnlyScaled | Features::alibi | Features::sqrt_distance);
}

Attention attention_of(const core::Problem& problem) {
  const float scale = problem.score.scale;
  return {.sequences = problem.sequences,
          .query_heads = problem.query_heads,
          .group_size = problem.group_size(),
          .mask = problem.mask,
          .key_indices = problem.key_indices,
          .score = problem.score,
          .logit_unit = folds_scale(problem) ? LogitUnit{scale, scale * kLog2E, 1 / scale} : LogitUnit{},
          .bias = {broadcast_tensor(problem.bias[0]), broadcast_tensor(problem.bias[1])},
          .sinks = problem.sinks,
          .dropout = problem.dropout,
          .dropout_gain = problem.dropout.gain(),
          .pages = problem.pages,
          .page_size = greater(problem.pages.page_size, 1),
          .k_scale = problem.k_scale,
          .v_scale = problem.v_scale,
          .captures = captures_of(problem)};
}

KernelConfig mask_config(const core::Problem& problem, const TileShape& shape) {
  KernelConfig config;
  config.flag("kOwnsKeys", shape.owner == Owner::keys)
      .flag("kPacksHeads", shape.packed_heads > 1)
      .flag("kSharesTiles", shape.shares_tiles)
      .flag("kNamesKeys", shape.names_keys)
      .flag("kChunks", shape.chunks)
      .flag("kPacksFunction", shape.packs_function)
      .flag("kPackedMask", packs_mask(problem))
      .number("kTileQueries", shape.queries)
      .number("kTileKeys", shape.keys)
      .features("kMasks", problem.features & (kMaskKinds - Features::band));
  return config;
}

void add_score_config(KernelConfig& config, const core::Problem& problem, const std::array<BiasUse, 2>& uses,
                      int learned_tensors) {
  config.flag("kFoldsScale", folds_scale(problem))
      .features("kTerms", problem.features & kScoreTerms)
      .nested("FirstBias", bias_config(problem, problem.bias[0], uses[0]))
      .nested("SecondBias", bias_config(problem, problem.bias[1], uses[1]))
      .members(function_source(problem, core::Role::score))
      .members(function_source(problem, core::Role::mask))
      .number("kLearnedTensors", learned_tensors)
      .flag("kExactSums", learned_tensors != 0 && problem.has(Features::deterministic))
      .flag("kDropout", problem.has(Features::dropout))
      .flag("kQuantised", problem.has(Features::fp8_cache))
      .flag("kPaged", problem.has(Features::pages));
}

}  // namespace foveal::cuda
