// The sums behind the gradients of the tensors that a score function captures.
#pragma once

#include <vector>

#include "core/problem.h"
#include "rules/exact_sum.h"

namespace foveal::cpu {

class CapturedSums {
 public:
  explicit CapturedSums(const core::BackwardProblem& problem);

  [[nodiscard]] bool is_wanted(int tensor) const {
    return tensor < std::ssize(gradients_) && gradients_[tensor].has_value();
  }

  /// For any thread at any time. Does nothing if `element` is negative.
  void add(int tensor, i64 element, double term) const;

  /// Writes every element of the gradients.
  void finish() const;

 private:
  /// Only one of the two has elements: the second under `deterministic`.
  struct OfTensor {
    std::vector<double> rounded;
    std::vector<rules::ExactSum> exact;
  };

  const core::CapturedGradients& gradients_;
  mutable std::vector<OfTensor> sums_;
};

}  // namespace foveal::cpu
