// A function's text, read into a graph with its derivatives.
#pragma once

#include <cstdint>
#include <vector>

#include "core/functions/graph.h"
#include "foveal/function.h"

namespace foveal::core {

enum class Role : std::uint8_t { score, mask };

/// As in errors.
constexpr const char* name_of(Role role) { return role == Role::score ? "score_mod" : "mask_mod"; }

struct Program {
  /// A lookup of a real, and d(result) / d(lookup).
  struct LookupDerivative {
    int lookup;
    int derivative;
  };

  Graph graph{};
  int result = 0;
  /// The nodes that `result` needs, in order.
  std::vector<int> steps{};
  /// Only a score function has these. The first is d(result) / d(score).
  int derivative = 0;
  std::vector<LookupDerivative> lookup_derivatives{};
  /// The nodes that the result and all derivatives need.
  std::vector<int> backward_steps{};

  [[nodiscard]] bool reads_any(unsigned inputs) const { return graph[result].reads_any(inputs); }

  /// Whether it only adds to the score.
  [[nodiscard]] bool is_additive() const {
    return graph[derivative].operation == Operation::literal && graph[derivative].literal == 1;
  }
};

/// Throws std::invalid_argument for a faulty text. Each distinct one is read once, and kept for good.
const Program& read_program(const Function& function, Role role);

}  // namespace foveal::core
