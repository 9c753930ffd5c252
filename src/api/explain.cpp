#include "api/explain.h"

#include <utility>
#include <vector>

#include "api/backends.h"
#include "core/checks/broadcast.h"
#include "core/options.h"
#include "core/text.h"

namespace foveal::api {
namespace {

using core::Problem;

std::string describe_rows(const rules::Layout& layout, const char* what) {
  if (layout.packed()) return fmt::format("{} packed {}", layout.rows, what);
  return fmt::format("{}{} {}", layout.ragged() ? "up to " : "", layout.rows, what);
}

std::string describe_broadcast(const char* name, const core::InputBroadcast& tensor, const Problem& problem) {
  const rules::BroadcastShape& shape = tensor.shape;
  const std::string inner = problem.sequences.inner_size > 1 ? fmt::format("{}, ", shape.inner) : "";
  return fmt::format("{} {} [{}, {}{}, {}, {}]", name, tensor.dtype, shape.outer, inner, shape.heads,
                     shape.queries, shape.keys);
}

/// A line of its own, or nothing for a plain call.
std::string describe_features(const Problem& problem) {
  using enum Features;
  std::vector<std::string> parts;
  // The line of shapes shows these, and the plan says what `deterministic` changes.
  Features rest = problem.features - (ragged | fp8_queries | gqa | two_batch_axes | deterministic);
  const auto takes = [&](Features some) { return has_any(std::exchange(rest, rest - some), some); };

  if (takes(pages)) {
    parts.push_back(fmt::format("page_table into {} pages of {} keys", problem.pages.pool_pages,
                                problem.pages.page_size));
  }
  if (takes(fp8_cache)) parts.push_back(fmt::format("{} k and v", problem.k.dtype));
  if (problem.q_scales.given()) parts.emplace_back("q_scale");
  if (problem.k_scale.given() || problem.k_token_scales.data != nullptr) parts.emplace_back("k_scale");
  if (problem.v_scale.given() || problem.v_token_scales.data != nullptr) parts.emplace_back("v_scale");
  if (const rules::Band& edges = problem.mask.band; takes(band) && edges.limited())
    parts.emplace_back(edges.left == rules::Band::kUnlimited && edges.right == 0 ? "causal" : "window");
  if (const rules::ColumnMask& mask = problem.mask.columns; takes(column_mask)) {
    parts.push_back(fmt::format("column_mask [{}, {}, {}, 4]{}", mask.batches, mask.heads, mask.keys,
                                mask.causal ? ", causal" : ""));
  }
  if (takes(dense_mask)) parts.push_back(describe_broadcast("mask", problem.dense_mask(), problem));
  const auto describe_blocks = [&](const rules::BlockGrid& grid, const std::string& form) {
    parts.push_back(fmt::format("block_mask, {} blocks of {} x {}", form, int{grid.queries}, int{grid.keys}));
  };
  if (const rules::BlockLists& lists = problem.mask.block_lists; takes(block_lists | token_blocks))
    describe_blocks(lists.grid, fmt::format("lists of up to {}", lists.slots()));
  if (takes(block_classes)) describe_blocks(problem.mask.block_classes.grid, "classified");
  if (takes(key_indices) && !problem.has(token_blocks))
    parts.push_back(fmt::format("key_indices, {} for each query", problem.key_indices.count));
  if (takes(softcap)) parts.push_back(fmt::format("softcap {}", problem.score.softcap));
  if (takes(alibi))
    parts.push_back(fmt::format("alibi_slopes, {} distance", takes(sqrt_distance) ? "sqrt" : "linear"));
  if (takes(bias)) {
    for (std::size_t index = 0; index < problem.bias.size(); ++index) {
      const char* name = core::bias_name(index, problem.bias[1].given);
      if (problem.bias[index].given) parts.push_back(describe_broadcast(name, problem.bias[index], problem));
    }
  }
  if (takes(sinks)) parts.emplace_back("sinks");
  if (takes(dropout)) {
    parts.push_back(fmt::format("dropout with probability {}/{}", problem.dropout.threshold,
                                rules::DropoutTerms::kLevels));
  }
  if (rest != none) parts.push_back(core::names_of(rest));
  return parts.empty() ? "" : fmt::format("features: {}\n", fmt::join(parts, "; "));
}

std::string describe_gradients(const core::BackwardProblem& problem) {
  std::vector<const char*> names;
  for (std::size_t index = 0; index < problem.grad_bias.size(); ++index) {
    if (problem.grad_bias[index].given) names.push_back(core::bias_name(index, problem.bias[1].given));
  }
  if (problem.grad_sinks.given) names.push_back("sinks");
  if (problem.learns_captured()) names.push_back("tensors of score_mod");
  return names.empty() ? "" : fmt::format("gradients: q, k, v, {}\n", fmt::join(names, ", "));
}

std::string describe(const char* pass, const Problem& problem, const std::string& gradients,
                     const core::Plan& plan) {
  const rules::Sequences& sequences = problem.sequences;
  return fmt::format(
      "back end: {}\n{}: {}, batch {}, {}, {}, Hq={}, Hk={}, D={}, Dv={}\n{}{}workspace: {} bytes\n{}",
      describe_backend(problem), pass, problem.q.dtype, sequences.batch_size,
      describe_rows(sequences.queries, "queries"), describe_rows(sequences.keys, "keys"), problem.query_heads,
      problem.key_heads, problem.head_size, problem.value_size, describe_features(problem), gradients,
      plan.workspace_bytes(), plan.describe());
}

}  // namespace

std::string explain(const core::ForwardProblem& problem, const core::Plan& plan) {
  return describe("forward", problem, "", plan);
}

std::string explain(const core::BackwardProblem& problem, const core::Plan& plan) {
  return describe("backward", problem, describe_gradients(problem), plan);
}

}  // namespace foveal::api
