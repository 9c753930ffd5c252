#include <string>

#include "core/backends.h"
#include "core/grids.h"
#include "core/plan.h"
#include "core/text.h"

namespace foveal::core {
namespace {

std::string describe_rows(const rules::Layout& layout, const char* what) {
  if (layout.packed()) return join({layout.rows, " packed ", what});
  return join({layout.ragged() ? "up to " : "", layout.rows, " ", what});
}

std::string describe_grid(const char* name, const InputGrid& grid, const rules::Sequences& sequences) {
  const rules::GridShape& shape = grid.shape;
  const std::string inner = sequences.inner_size > 1 ? join({shape.inner, ", "}) : "";
  return join({name, " ", grid.dtype, " [", shape.outer, ", ", inner, shape.heads, ", ", shape.queries, ", ",
               shape.keys, "]"});
}

/// A line of its own, or nothing for a plain call.
std::string describe_features(const Problem& problem) {
  std::string text;
  const auto add = [&](std::initializer_list<Phrase> feature) {
    text += join({text.empty() ? "features: " : "; ", join(feature)});
  };
  if (const rules::PageTable& pages = problem.pages; pages.given()) {
    add({"page_table into ", pages.pool_pages, " pages of ", pages.page_size, " keys"});
  }
  if (problem.k.dtype != problem.q.dtype) add({problem.k.dtype, " k and v"});
  if (problem.k_scale.given()) add({"k_scale"});
  if (problem.v_scale.given()) add({"v_scale"});
  const rules::Band& band = problem.band;
  if (band.limited()) add({band.left == rules::Band::kUnlimited && band.right == 0 ? "causal" : "window"});
  if (const rules::ColumnMask& mask = problem.column_mask; mask.given()) {
    add({"column_mask [", mask.batches, ", ", mask.heads, ", ", mask.keys, ", 4]",
         mask.causal ? ", causal" : ""});
  }
  if (problem.dense_mask.given) add({describe_grid("mask", problem.dense_mask, problem.sequences)});
  if (problem.score.softcap != 0) add({"softcap ", problem.score.softcap});
  if (problem.score.alibi != rules::Alibi::none) {
    add({"alibi_slopes, ", problem.score.alibi == rules::Alibi::sqrt ? "sqrt" : "linear", " distance"});
  }
  for (std::size_t index = 0; index < problem.bias.size(); ++index) {
    if (!problem.bias[index].given) continue;
    add({describe_grid(bias_name(index, problem.bias[1].given), problem.bias[index], problem.sequences)});
  }
  if (problem.sinks.given()) add({"sinks"});
  if (problem.dropout.given()) {
    add({"dropout with probability ", problem.dropout.threshold, "/", rules::DropoutTerms::kLevels});
  }
  if (problem.batch_invariant) add({"batch_invariant"});
  return text.empty() ? text : text + "\n";
}

std::string describe_gradients(const BackwardProblem& problem) {
  std::string names;
  for (std::size_t index = 0; index < problem.grad_bias.size(); ++index) {
    if (problem.grad_bias[index].given) names += join({", ", bias_name(index, problem.bias[1].given)});
  }
  if (problem.grad_sinks.given) names += ", sinks";
  return names.empty() ? names : join({"gradients: q, k, v", names, "\n"});
}

std::string describe_call(const char* pass, const Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  return join({"back end: ", describe_backend(problem), "\n"}) +
         join({pass, ": ", problem.q.dtype, ", batch ", sequences.batch_size, ", "}) +
         join({describe_rows(sequences.queries, "queries"), ", ", describe_rows(sequences.keys, "keys")}) +
         join({", Hq=", problem.query_heads, ", Hk=", problem.key_heads}) +
         join({", D=", problem.head_size, ", Dv=", problem.value_size, "\n"}) + describe_features(problem);
}

std::string describe_plan(const Plan& plan) {
  return join({"workspace: ", plan.workspace_bytes(), " bytes\n"}) + plan.describe();
}

}  // namespace

std::string explain(const ForwardProblem& problem, const Plan& plan) {
  return describe_call("forward", problem) + describe_plan(plan);
}

std::string explain(const BackwardProblem& problem, const Plan& plan) {
  return describe_call("backward", problem) + describe_gradients(problem) + describe_plan(plan);
}

}  // namespace foveal::core
