// What the source of a function has to know about one call: which integers fit in 32 bits, and where each
// captured value lies among the kernel's arguments. Calls that agree in those share their kernels.
#pragma once

#include <string>
#include <vector>

#include "core/problem.h"
#include "kernels/functions/captures.h"
#include "rules/ranges.h"

namespace foveal::cuda {

class FunctionLayout {
 public:
  /// The call must have a function in that role.
  FunctionLayout(const core::Problem& problem, core::Role role);

  [[nodiscard]] const core::BoundFunction& function() const { return function_; }
  /// The same for two layouts only if their sources are.
  [[nodiscard]] std::string key() const;

  [[nodiscard]] bool is_narrow(int node) const { return ranges_[node].fits(31); }
  /// Whether the node divides a narrow integer by a positive one that the host knows.
  [[nodiscard]] bool has_divisor(int node) const;
  /// Whether a tensor's sizes and strides need 64 bits.
  [[nodiscard]] bool is_huge(int tensor) const;
  /// Where a number, a divisor or a lookup's tensor lies.
  [[nodiscard]] int offset(int node) const { return offsets_[node]; }

  /// Writes its part, and leaves that of the other role.
  void fill(Captures& captures) const;

 private:
  [[nodiscard]] rules::Range find_range(const core::Problem& problem, int node) const;
  int place(int node);
  int take(int bytes, int alignment);

  const core::BoundFunction& function_;
  const core::Graph& graph_ = function_.program.graph;
  std::vector<rules::Range> ranges_;
  std::vector<int> offsets_;
  int end_ = 0;
};

/// Those of both functions.
Captures captures_of(const core::Problem& problem);

}  // namespace foveal::cuda
