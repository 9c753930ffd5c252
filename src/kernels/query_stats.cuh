// What the forward pass left for one query, and the terms that the backward pass makes of it.
#pragma once

#include "kernels/backward_workspace.h"
#include "kernels/ptx/numbers.cuh"

namespace foveal {

/// By default, those of padding.
struct QueryStats {
  float reference = -ptx::infinity();
  float log_sum = 0;
  float grad_lse = 0;

  FOVEAL_DEVICE static QueryStats read(const TermSources& sources, const rules::Sequence& sequence, int head,
                                       int query) {
    QueryStats own;
    if (query >= sequence.queries.length) return own;
    const auto find = [&](const Rows& tensor) {
      return tensor.row<float>(sequence, head, sequence.queries.start + query);
    };
    if (sources.stats.data != nullptr) {
      own.reference = find(sources.stats)[0];
      own.log_sum = find(sources.stats)[sources.stats.strides.channel];
    } else {
      own.reference = *find(sources.lse);
    }
    if (sources.grad_lse.data != nullptr) own.grad_lse = *find(sources.grad_lse);
    return own;
  }

  /// All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE QueryStats of_lane_in_quad(int index) const {
    const auto fetch = [lane = ptx::lane() / 4 * 4 + index](float value) {
      return ptx::as_float(ptx::value_of_lane(static_cast<int>(ptx::as_bits(value)), lane));
    };
    return {fetch(reference), fetch(log_sum), fetch(grad_lse)};
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_huge() const { return !is_empty() && ptx::abs(reference) > kHugeScore; }

  /// `product` is dO . O.
  [[nodiscard]] FOVEAL_DEVICE OneQueryTerms terms(float product) const {
    if (is_empty()) return {.shift = ptx::infinity(), .mean = 0, .reference = 0};
    return {.shift = (log_sum + (is_huge() ? 0 : reference)) * kLog2E,
            .mean = product - grad_lse,
            .reference = is_huge() ? reference : 0};
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE bool is_empty() const { return reference == -ptx::infinity(); }
};

}  // namespace foveal
