#include "cpu/padding.h"

#include <cstdint>
#include <limits>

#include "cpu/head_rows.h"
#include "cpu/parallel.h"

namespace foveal::cpu {
namespace {

/// One side of a problem: its queries or its keys.
class Side {
 public:
  Side(const rules::Sequences& sequences, const rules::Layout& layout, int heads, int threads)
      : sequences_(sequences), layout_(layout), heads_(heads), threads_(threads) {}

  /// Sets some channels of every padding row to `value`.
  template <class Element>
  void fill(const core::OutputRows& tensor, Interval channels, Element value) const {
    if (tensor.data == nullptr || !layout_.ragged()) return;
    const double cost = static_cast<double>(layout_.rows) * channels.size();
    parallel_for(i64{sequences_.batch_size} * heads_, cost, threads_, [&](i64 task) {
      const auto batch = static_cast<int>(task / heads_);
      const OutputHead head(tensor, sequences_[batch], {}, static_cast<int>(task % heads_));
      for (const Interval rows :
           {layout_.padding_before(batch), layout_.padding_after(batch, sequences_.batch_size)}) {
        for (int row = rows.begin; row < rows.end; ++row) {
          for (int channel = channels.begin; channel < channels.end; ++channel) {
            *head.at<Element>(row, channel) = value;
          }
        }
      }
    });
  }

  void zero(const core::OutputRows& tensor, int channels) const {
    if (tensor.dtype == DType::float32) return fill(tensor, {0, channels}, 0.F);
    fill(tensor, {0, channels}, std::uint16_t{0});
  }

 private:
  const rules::Sequences& sequences_;
  const rules::Layout& layout_;
  int heads_;
  int threads_;
};

}  // namespace

void fill_padding(const core::ForwardProblem& problem, int threads) {
  constexpr float kEmpty = -std::numeric_limits<float>::infinity();
  const Side queries(problem.sequences, problem.sequences.queries, problem.query_heads, threads);
  queries.zero(problem.out, problem.value_size);
  queries.fill(problem.lse, {0, 1}, kEmpty);
  queries.fill(problem.stats, {0, 1}, kEmpty);
  queries.fill(problem.stats, {1, 2}, 0.F);
}

void fill_padding(const core::BackwardProblem& problem, int threads) {
  const Side queries(problem.sequences, problem.sequences.queries, problem.query_heads, threads);
  const Side keys(problem.sequences, problem.sequences.keys, problem.key_heads, threads);
  queries.zero(problem.grad_q, problem.head_size);
  keys.zero(problem.grad_k, problem.head_size);
  keys.zero(problem.grad_v, problem.value_size);
}

}  // namespace foveal::cpu
