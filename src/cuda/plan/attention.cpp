#include "cuda/plan/attention.h"

namespace foveal::cuda {
namespace {

KernelConfig bias_config(const core::InputBroadcast& bias, const BiasUse& use) {
  KernelConfig config;
  config.flag("kGiven", bias.given).flag("kStaged", use.staged).flag("kSummed", use.sums.has_value());
  if (bias.given) {
    config.type("Element", bias.dtype)
        .flag("kVariesByQuery", bias.strides.query != 0)
        .flag("kVariesByKey", bias.strides.key != 0);
  }
  if (use.sums) config.flag("kSumsByQuery", use.sums->queries > 1);
  return config;
}

}  // namespace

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
          .score = problem.score,
          .logit_unit = folds_scale(problem) ? LogitUnit{scale, scale * kLog2E, 1 / scale} : LogitUnit{},
          .bias = {broadcast_tensor(problem.bias[0]), broadcast_tensor(problem.bias[1])},
          .sinks = problem.sinks,
          .dropout = problem.dropout,
          .dropout_gain = problem.dropout.gain(),
          .pages = problem.pages,
          .k_scale = problem.k_scale,
          .v_scale = problem.v_scale};
}

KernelConfig mask_config(const core::Problem& problem, const TileShape& shape) {
  KernelConfig config;
  config.flag("kOwnsKeys", shape.owner == Owner::keys)
      .number("kTileQueries", shape.queries)
      .number("kTileKeys", shape.keys)
      .features("kMasks", problem.features & (kMaskKinds - Features::band));
  return config;
}

void add_score_config(KernelConfig& config, const core::Problem& problem,
                      const std::array<BiasUse, 2>& uses) {
  config.flag("kFoldsScale", folds_scale(problem))
      .features("kTerms", problem.features & kScoreTerms)
      .nested("FirstBias", bias_config(problem.bias[0], uses[0]))
      .nested("SecondBias", bias_config(problem.bias[1], uses[1]))
      .flag("kDropout", problem.has(Features::dropout))
      .flag("kPaged", problem.has(Features::pages));
}

}  // namespace foveal::cuda
