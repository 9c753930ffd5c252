#include "cpu/sums/broadcast_sums.h"

#include <algorithm>

#include "cpu/tensors/broadcast.h"
#include "cpu/tensors/elements.h"
#include "cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

/// Whether each element is the gradient of just one score.
bool needs_no_sum(const core::Problem& problem, const rules::BroadcastShape& shape) {
  return i64{shape.outer} * shape.inner == problem.sequences.batch_size &&
         shape.heads == problem.query_heads && shape.queries > 1 && shape.keys > 1 &&
         !problem.has(Features::key_indices);
}

/// For a gradient with a query axis. One with no key axis gets up to a term for each key.
i64 terms_of_element(const core::Problem& problem, const rules::BroadcastShape& shape) {
  const i64 heads = i64{problem.sequences.batch_size} * problem.query_heads;
  return heads / std::max<i64>(i64{shape.outer} * shape.inner * shape.heads, 1) *
         (shape.keys == 1 ? problem.sequences.keys.rows : 1);
}

/// Sets each row of `tensor` to the numbers that row_values(row index) points to.
template <class RowValues>
void write_rows(const core::OutputBroadcast& tensor, double row_cost, int threads, RowValues row_values) {
  with_element(tensor.dtype, [&]<class Element>(Element) {
    parallel_for(row_count(tensor.shape), row_cost, threads, [&](i64 row) {
      const auto* const from = row_values(row);
      auto* const to = static_cast<typename Element::Stored*>(tensor.data) +
                       BroadcastRow(tensor.shape, row).offset(tensor.strides);
      const i64 stride = tensor.strides.key;
      for (int key = 0, keys = tensor.shape.keys; key < keys; ++key)
        to[key * stride] = Element::narrow(static_cast<float>(from[key]));
    });
  });
}

void fill_with_zeros(const core::OutputBroadcast& tensor, int threads) {
  const std::vector<float> zeros(tensor.shape.keys);
  write_rows(tensor, kScalarCost + tensor.shape.keys, threads, [&](i64 /*row*/) { return zeros.data(); });
}

}  // namespace

BroadcastSums::BroadcastSums(const core::Problem& problem, const core::OutputBroadcast& gradient,
                             const Waves& waves, int threads)
    : problem_(problem),
      gradient_(gradient),
      waves_(waves),
      copies_(groups_share_rows(problem, gradient) ? waves.copies() : 1) {
  if (!gradient.given) return;
  if (gradient.shape.queries == 1 || problem.is_long_sum(terms_of_element(problem, gradient.shape))) {
    doubles_ = make_copies<double>(threads);
  } else if (copies_ == 1 && (gradient.dtype == DType::float32 || needs_no_sum(problem, gradient.shape))) {
    fill_with_zeros(gradient, threads);
  } else {
    floats_ = make_copies<float>(threads);
  }
}

template <class Sum>
std::unique_ptr<Sum[]> BroadcastSums::make_copies(int threads) const {
  auto sums = std::make_unique_for_overwrite<Sum[]>(copies_ * gradient_.shape.size());
  const int keys = gradient_.shape.keys;
  parallel_for(copies_ * row_count(gradient_.shape), kScalarCost + keys, threads,
               [&](i64 row) { std::fill_n(sums.get() + row * keys, keys, Sum{}); });
  return sums;
}

int BroadcastSums::own_keys(Group group) const {
  if (!gradient_.given || gradient_.shape.queries != 1) return 0;
  return gradient_.shape.keys == 1 ? 1 : problem_.sequences.keys.span(group.batch).length;
}

BroadcastSums::Own BroadcastSums::make_own(Group group) const {
  return Own(i64{problem_.group_size()} * own_keys(group));
}

HeadSums BroadcastSums::target(Group group, int head, Own& own) const {
  if (!gradient_.given) return {};
  if (gradient_.shape.queries == 1) {
    return {.rows = {.data = own.data() + i64{head % problem_.group_size()} * own_keys(group),
                     .strides = {.channel = gradient_.shape.keys == 1 ? 0 : 1}},
            .in_double = true};
  }
  if (floats_ == nullptr && doubles_ == nullptr) return {.rows = as_rows(gradient_)};
  const i64 first = (copies_ > 1 ? waves_.copy_for(group) : 0) * gradient_.shape.size();
  const core::OutputBroadcast copy{
      .data = floats_ != nullptr ? static_cast<void*>(floats_.get() + first) : doubles_.get() + first,
      .strides = contiguous_strides(gradient_.shape)};
  return {.rows = as_rows(copy), .in_double = doubles_ != nullptr};
}

void BroadcastSums::add(Group group, const Own& own) const {
  if (own.empty()) return;
  const rules::Sequence sequence = problem_.sequences[group.batch];
  const int group_size = problem_.group_size();
  const i64 keys = own_keys(group);
  const rules::BroadcastStrides strides = contiguous_strides(gradient_.shape);
  for (int member = 0; member < group_size; ++member) {
    double* const sums = doubles_.get() + strides.offset(sequence, group.key_head * group_size + member);
    for (i64 key = 0; key < keys; ++key) sums[key * strides.key] += own[member * keys + key];
  }
}

template <class Sum>
void BroadcastSums::join_copies(Sum* sums, int threads) const {
  const int keys = gradient_.shape.keys;
  write_rows(gradient_, kScalarCost + 1.0 * copies_ * keys, threads, [&](i64 row) {
    Sum* const first = sums + row * keys;
    for (int copy = 1; copy < copies_; ++copy) {
      const Sum* const more = first + copy * gradient_.shape.size();
      for (int key = 0; key < keys; ++key) first[key] += more[key];
    }
    return first;
  });
}

void BroadcastSums::finish(int threads) const {
  if (floats_ != nullptr) join_copies(floats_.get(), threads);
  if (doubles_ != nullptr) join_copies(doubles_.get(), threads);
}

}  // namespace foveal::cpu
