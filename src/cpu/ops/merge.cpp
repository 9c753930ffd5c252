#include "cpu/ops/merge.h"

#include <cmath>
#include <limits>
#include <vector>

#include "cpu/tensors/float_rows.h"
#include "cpu/threads/parallel.h"
#include "rules/merge.h"

namespace foveal::cpu {
namespace {

struct Math {
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
  static float lowest() { return -std::numeric_limits<float>::infinity(); }
};

/// Each thread has one, for its buffers.
class RowMerger {
 public:
  void merge(const core::MergeProblem& problem, int batch, int row, int head) {
    const auto offset = [&](const auto& tensor) {
      return tensor.strides.offset({.outer = batch}, head, row);
    };
    const rules::PartWeights<kMaxMergeParts, Math> weights(problem.part_count, [&](int part) {
      const core::InputRows& lse = problem.parts[part].lse;
      return static_cast<const float*>(lse.data)[offset(lse)];
    });
    values_.resize(problem.head_size);
    sums_.assign(problem.head_size, weights.zero());
    for (int part = 0; part < problem.part_count; ++part) {
      if (weights.is_empty(part)) continue;
      load_row(problem.parts[part].out, offset(problem.parts[part].out), values_);
      const float weight = weights[part];
      for (int channel = 0; channel < problem.head_size; ++channel)
        sums_[channel] += weight * values_[channel];
    }
    store_row(problem.out, offset(problem.out), sums_);
    static_cast<float*>(problem.lse.data)[offset(problem.lse)] = weights.lse();
  }

 private:
  std::vector<float> values_;
  std::vector<float> sums_;
};

}  // namespace

void merge(const core::MergeProblem& problem, const Resources& resources) {
  const double row_cost = (kScalarCost + kChannelCost * problem.head_size) * (problem.part_count + 1);
  parallel_for(i64{problem.batch_size} * problem.rows, row_cost * problem.heads, thread_count(resources),
               [&](i64 token) {
                 const auto batch = static_cast<int>(token / problem.rows);
                 const auto row = static_cast<int>(token % problem.rows);
                 auto& merger = thread_scratch<RowMerger>();
                 for (int head = 0; head < problem.heads; ++head) merger.merge(problem, batch, row, head);
               });
}

}  // namespace foveal::cpu
