// Turns the sums of a bias's gradient into that gradient.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class Config>
concept FinishBiasGradientConfig = requires {
  typename Config::Result;  // The gradient's dtype.
  typename Config::Sum;     // That of its sums.
};

/// One thread adds the partial sums of a few elements of a row, in order, and stores them.
template <FinishBiasGradientConfig Config>
struct FinishBiasGradient {
  using Params = FinishBiasGradientParams;
  using Result = typename Config::Result;
  using Sum = typename Config::Sum;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::BroadcastShape& shape = params.shape;
    const rules::BroadcastShape& partials = params.sums.shape;
    Unravel<u64> unravel{u64{blockIdx.x} * kThreads + threadIdx.x};
    const int threads_in_row = ceil_div(shape.keys, Params::kKeys);
    const int first_key = unravel(threads_in_row);
    const int query = unravel(shape.queries);
    const int head = unravel(shape.heads);
    const int inner = unravel(shape.inner);
    if (unravel.rest >= static_cast<u64>(shape.outer)) return;
    const int outer = static_cast<int>(unravel.rest);

    const auto for_each_key = [&](auto visit) {
      FOVEAL_UNROLL
      for (int n = 0; n < Params::kKeys; ++n) {
        if (const int key = first_key + n * threads_in_row; key < shape.keys) visit(n, key);
      }
    };
    Sum sums[Params::kKeys] = {};
    FOVEAL_NO_UNROLL
    for (int o = outer; o < partials.outer; o += shape.outer) {
      FOVEAL_NO_UNROLL
      for (int i = inner; i < partials.inner; i += shape.inner) {
        FOVEAL_NO_UNROLL
        for (int h = head; h < partials.heads; h += shape.heads) {
          const i64 plane = (i64{o} * partials.inner + i) * partials.heads + h;
          const Sum* row =
              static_cast<const Sum*>(params.sums.data) + (plane * shape.queries + query) * partials.keys;
          for_each_key([&](int n, int key) { sums[n] += row[key]; });
        }
      }
    }
    const rules::BroadcastStrides& strides = params.gradient.strides;
    Result* row =
        params.gradient.head<Result>({.outer = outer, .inner = inner}, head) + query * strides.query;
    const bool spoilt = has_any_fault(params.state);
    for_each_key([&](int n, int key) {
      row[key * strides.key] =
          ptx::narrow<Result>(spoilt ? ptx::not_a_number() : static_cast<float>(sums[n]));
    });
  }
};

}  // namespace foveal::passes
