#include "cpu/ops/quantise.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/tensors/float_rows.h"
#include "cpu/threads/parallel.h"
#include "rules/feedback.h"

namespace foveal::cpu {
namespace {

using Row = std::vector<float>;
using Matrix = std::vector<Row>;

float largest_magnitude(const Row& row, float largest = 0) {
  for (const float value : row) largest = greater(largest, std::abs(rules::finite_or_zero(value)));
  return largest;
}

/// Turns C into F.
Matrix factorise(Matrix c, int channels) {
  const int size = static_cast<int>(c.size());
  float trace = 0;
  for (int i = 0; i < size; ++i) trace += c[i][i];
  for (int i = 0; i < size; ++i) c[i][i] += rules::feedback_damping(trace, channels);
  Row factors(size);
  for (int pivot = size - 1; pivot >= rules::kFeedbackBlock; --pivot) {
    for (int j = 0; j < size; ++j)
      factors[j] = rules::is_eliminated(pivot, j) ? c[pivot][j] / c[pivot][pivot] : 0;
    for (int i = 0; i < pivot; ++i) {
      const float of_row = c[pivot][i];
      for (int j = 0; j < size; ++j) c[i][j] -= of_row * factors[j];
    }
  }
  Matrix feedback = c;
  for (int i = 0; i < size; ++i) {
    for (int j = 0; j < size; ++j) feedback[i][j] = rules::feedback_at(c, i, j, 1 / c[j][j]);
  }
  return feedback;
}

/// One sequence's key head, with its query heads.
class HeadQuantiser {
 public:
  HeadQuantiser(const core::QuantiseProblem& problem, int batch, int key_head)
      : problem_(problem),
        results_(problem.results),
        sequence_(problem.sequences[batch]),
        key_head_(key_head),
        group_(rules::feedback_group(problem.head_size)),
        row_(round_up(problem.head_size, group_)),
        mean_(row_.size()) {}

  void round_keys() {
    const float scale = number(results_.k_scale, key_head_) = rules::key_scale(measure_keys());
    const std::vector<Matrix> feedback = fit_feedback();
    for (int key = sequence_.keys.start; key < sequence_.keys.end(); ++key) {
      load(problem_.k, key_head_, key);
      for (int i = 0; float& value : row_) value = (rules::finite_or_nan(value) - mean_[i++]) / scale;
      for (int first = 0; const Matrix& of_group : feedback) feed_back(of_group, first), first += group_;
      store(results_.k, key_head_, key, std::span(row_).first(problem_.head_size), 1);
    }
  }

  void round_values() const {
    Row row(problem_.value_size);
    const auto load_values = [&](int key) {
      load_row(problem_.v, problem_.v.strides.offset(sequence_, key_head_, key), row);
    };
    float largest = 0;
    for (int key = sequence_.keys.start; key < sequence_.keys.end(); ++key)
      load_values(key), largest = largest_magnitude(row, largest);
    const float scale = number(results_.v_scale, key_head_) = rules::fitting_scale(rules::kE4M3, largest);
    for (int key = sequence_.keys.start; key < sequence_.keys.end(); ++key)
      load_values(key), store(results_.v, key_head_, key, row, scale);
  }

  /// Comes after the keys.
  void round_queries() {
    const int heads = problem_.group_size();
    for (int query = sequence_.queries.start; query < sequence_.queries.end(); ++query) {
      for (int head = key_head_ * heads; head < (key_head_ + 1) * heads; ++head) {
        load(problem_.q, head, query);
        const float scale = number(results_.q_scale, head, query) =
            rules::fitting_scale(rules::kE4M3, largest_magnitude(row_));
        store(results_.q, head, query, std::span(row_).first(problem_.head_size), scale);
        if (problem_.centres)
          number(results_.shift, head, query) =
              static_cast<float>(std::inner_product(row_.begin(), row_.end(), mean_.begin(), 0.0));
      }
    }
  }

 private:
  /// Finds their mean, and returns their largest magnitude.
  float measure_keys() {
    std::vector<double> sums(row_.size());
    float largest = 0;
    for (int key = sequence_.keys.start; key < sequence_.keys.end(); ++key) {
      load(problem_.k, key_head_, key);
      largest = largest_magnitude(row_, largest);
      for (int i = 0; double& sum : sums) sum += rules::finite_or_zero(row_[i++]);
    }
    for (int i = 0; i < problem_.head_size && problem_.centres; ++i)
      mean_[i] = static_cast<float>(sums[i] / greater(sequence_.keys.length, 1));
    return largest;
  }

  /// An F for each group of channels.
  std::vector<Matrix> fit_feedback() {
    const rules::QuerySamples samples{sequence_.queries.length, greater(problem_.group_size(), 1)};
    std::vector<Matrix> feedback;
    Row ordered(group_);
    for (int first = 0; first < problem_.head_size; first += group_) {
      Matrix c(group_, Row(group_));
      for (int sample = 0; sample < samples.count() && problem_.query_heads > 0; ++sample) {
        load(problem_.q, key_head_ * samples.heads + samples.head(sample),
             sequence_.queries.start + samples.row(sample));
        for (int i = 0; i < group_; ++i) ordered[i] = row_[first + rules::feedback_place(i)];
        for (int i = 0; i < group_; ++i) {
          for (int j = 0; j < group_; ++j) c[i][j] += ordered[i] * ordered[j];
        }
      }
      feedback.push_back(factorise(std::move(c), lesser(group_, problem_.head_size - first)));
    }
    return feedback;
  }

  /// Moves each of a group's channels to where it should be rounded from.
  void feed_back(const Matrix& feedback, int first) {
    offsets_.assign(group_, 0);
    for (int i = 0; i < group_; ++i) {
      float& value = row_[first + rules::feedback_place(i)];
      const float error = value - Float8E4M3::widen(rules::quantised(rules::kE4M3, value + offsets_[i], 1));
      value += offsets_[i];
      for (int j = rules::feedback_end(i); j < group_; ++j) offsets_[j] += error * feedback[i][j];
    }
  }

  /// A row of q or k, with zeros up to a whole group.
  void load(const core::InputRows& tensor, int head, int row) {
    std::fill(row_.begin() + problem_.head_size, row_.end(), 0);
    load_row(tensor, tensor.strides.offset(sequence_, head, row), std::span(row_).first(problem_.head_size));
  }

  void store(const core::OutputRows& tensor, int head, int row, std::span<const float> values,
             float scale) const {
    store_row(tensor, tensor.strides.offset(sequence_, head, row), values, [=](float value) {
      return rules::quantised(rules::kE4M3, rules::finite_or_nan(value), scale);
    });
  }

  [[nodiscard]] float& number(const core::OutputRows& tensor, int head, int row = 0) const {
    return static_cast<float*>(tensor.data)[tensor.strides.offset(sequence_, head, row)];
  }

  const core::QuantiseProblem& problem_;
  const core::QuantiseProblem::Results& results_;
  rules::Sequence sequence_;
  int key_head_;
  int group_;
  Row row_;
  Row mean_;
  Row offsets_;
};

}  // namespace

void quantise(const core::QuantiseProblem& problem, const Resources& resources) {
  const double cost = static_cast<double>(problem.sequences.keys.rows + rules::QuerySamples::kMost) *
                      problem.head_size * problem.head_size;
  parallel_for(i64{problem.sequences.batch_size} * problem.key_heads, cost, thread_count(resources),
               [&](i64 task) {
                 HeadQuantiser head(problem, static_cast<int>(task / problem.key_heads),
                                    static_cast<int>(task % problem.key_heads));
                 head.round_keys(), head.round_values(), head.round_queries();
               });
}

}  // namespace foveal::cpu
