#include <string>

#include "core/backends.h"
#include "core/plan.h"
#include "core/text.h"

namespace foveal::core {
namespace {

std::string describe_rows(const rules::Layout& layout, const char* what) {
  if (layout.packed()) return join({layout.rows, " packed ", what});
  return join({layout.ragged() ? "up to " : "", layout.rows, " ", what});
}

std::string describe_call(const char* pass, const Problem& problem, const Plan& plan) {
  const rules::Sequences& sequences = problem.sequences;
  return join({"back end: ", describe_backend(problem), "\n"}) +
         join({pass, ": ", problem.q.dtype, ", batch ", sequences.batch_size, ", "}) +
         join({describe_rows(sequences.queries, "queries"), ", ", describe_rows(sequences.keys, "keys")}) +
         join({", Hq=", problem.query_heads, ", Hk=", problem.key_heads}) +
         join({", D=", problem.head_size, ", Dv=", problem.value_size, "\n"}) +
         join({"workspace: ", plan.workspace_bytes(), " bytes\n"}) + plan.describe();
}

}  // namespace

std::string explain(const ForwardProblem& problem, const Plan& plan) {
  return describe_call("forward", problem, plan);
}

std::string explain(const BackwardProblem& problem, const Plan& plan) {
  return describe_call("backward", problem, plan);
}

}  // namespace foveal::core
