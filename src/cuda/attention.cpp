#include "cuda/attention.h"

namespace foveal::cuda {
namespace {

const char* name_of(rules::Alibi alibi) {
  if (alibi == rules::Alibi::none) return "rules::Alibi::none";
  return alibi == rules::Alibi::linear ? "rules::Alibi::linear" : "rules::Alibi::sqrt";
}

KernelConfig bias_config(const core::InputGrid& bias, const BiasUse& use) {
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
  return score.scale > 1e-12F && score.scale < 1e12F && score.softcap == 0 && !has_bias(problem);
}

rules::GridShape stored_shape(const core::InputGrid& grid) {
  const auto stored = [](int size, i64 stride) { return stride == 0 ? lesser(size, 1) : size; };
  const auto& [outer, inner, heads, queries, keys] = grid.shape;
  const rules::GridStrides& strides = grid.strides;
  return {stored(outer, strides.outer), stored(inner, strides.inner), stored(heads, strides.head),
          stored(queries, strides.query), stored(keys, strides.key)};
}

Attention attention_of(const core::Problem& problem) {
  return {.sequences = problem.sequences,
          .query_heads = problem.query_heads,
          .group_size = problem.group_size(),
          .band = problem.band,
          .column_mask = problem.column_mask,
          .dense_mask = grid_of(problem.dense_mask),
          .score = problem.score,
          .bias = {grid_of(problem.bias[0]), grid_of(problem.bias[1])},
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
      .flag("kColumnMask", problem.column_mask.given())
      .flag("kDenseMask", problem.dense_mask.given);
  return config;
}

void add_score_config(KernelConfig& config, const core::Problem& problem,
                      const std::array<BiasUse, 2>& uses) {
  config.flag("kFoldsScale", folds_scale(problem))
      .flag("kSoftcap", problem.score.softcap != 0)
      .constant("kAlibi", name_of(problem.score.alibi))
      .nested("FirstBias", bias_config(problem.bias[0], uses[0]))
      .nested("SecondBias", bias_config(problem.bias[1], uses[1]))
      .flag("kDropout", problem.dropout.given())
      .flag("kPaged", problem.pages.given());
}

}  // namespace foveal::cuda
