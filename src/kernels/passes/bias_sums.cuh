// Before and after the kernel that adds up a bias's gradient.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

/// One thread clears four sums. The workspace's alignment leaves room for the last four.
template <class /*EmptyConfig*/>
struct ClearBiasSums {
  using Params = BiasSums;

  FOVEAL_DEVICE static void run(const Params& sums) {
    ptx::follow_previous_kernel();
    const i64 index = i64{blockIdx.x} * kThreads + threadIdx.x;
    if (4 * index < sums.shape.size()) reinterpret_cast<Vector<float, 4>*>(sums.data)[index] = {};
  }
};

template <class Config>
concept FinishBiasGradientConfig = requires {
  typename Config::Result;  // The gradient's dtype.
};

/// One thread adds the partial sums of one element, in order, and stores it.
template <FinishBiasGradientConfig Config>
struct FinishBiasGradient {
  using Params = FinishBiasGradientParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::BroadcastShape& shape = params.shape;
    const rules::BroadcastShape& partials = params.sums.shape;
    Unravel<u64> unravel{u64{blockIdx.x} * kThreads + threadIdx.x};
    const int key = unravel(shape.keys);
    const int query = unravel(shape.queries);
    const int head = unravel(shape.heads);
    const int inner = unravel(shape.inner);
    if (unravel.rest >= static_cast<u64>(shape.outer)) return;
    const int outer = static_cast<int>(unravel.rest);

    float sum = has_any_fault(params.state) ? ptx::not_a_number() : 0;
    for (int o = outer; o < partials.outer; o += shape.outer) {
      for (int i = inner; i < partials.inner; i += shape.inner) {
        for (int h = head; h < partials.heads; h += shape.heads) {
          const i64 plane = (i64{o} * partials.inner + i) * partials.heads + h;
          sum += params.sums.data[(plane * shape.queries + query) * shape.keys + key];
        }
      }
    }
    const rules::BroadcastStrides& strides = params.gradient.strides;
    params.gradient.head<Result>({.outer = outer, .inner = inner},
                                 head)[query * strides.query + key * strides.key] = ptx::narrow<Result>(sum);
  }
};

}  // namespace foveal::passes
