// What the forward pass left for one query, and the terms that the backward pass makes of it.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// By default, those of padding.
struct QueryStats {
  float row_max = -ptx::infinity();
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
      own.row_max = find(sources.stats)[0];
      own.log_sum = find(sources.stats)[sources.stats.strides.channel];
    } else {
      own.row_max = *find(sources.lse);
    }
    if (sources.grad_lse.data != nullptr) own.grad_lse = *find(sources.grad_lse);
    return own;
  }

  /// A quad works on kRows queries, 8 apart from `query` on. Lane i reads the stats of number i % kRows.
  template <int kRows>
  FOVEAL_DEVICE static QueryStats read_in_quad(const TermSources& sources, const rules::Sequence& sequence,
                                               int head, int query) {
    return read(sources, sequence, head, query + 8 * (lane_in_quad() % kRows));
  }

  /// All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE QueryStats of_lane_in_quad(int index) const {
    const auto fetch = [lane = ptx::lane() / 4 * 4 + index](float value) {
      return ptx::as_float(ptx::value_of_lane(static_cast<int>(ptx::as_bits(value)), lane));
    };
    return {fetch(row_max), fetch(log_sum), fetch(grad_lse)};
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_huge() const { return !is_empty() && ptx::abs(row_max) > kHugeScore; }

  /// `delta` is dO . O.
  [[nodiscard]] FOVEAL_DEVICE OneQueryTerms terms(float delta) const {
    if (is_empty()) return {.scaled_lse = ptx::infinity(), .delta = 0, .row_max = 0};
    return {.scaled_lse = (log_sum + (is_huge() ? 0 : row_max)) * kLog2E,
            .delta = delta - grad_lse,
            .row_max = is_huge() ? row_max : 0};
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE bool is_empty() const { return row_max == -ptx::infinity(); }
};

}  // namespace foveal
