// Rounds the sums of a captured tensor's gradient. One thread takes one element.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"
#include "rules/exact_sum.h"

namespace foveal::passes {

template <class Config>
concept FinishCapturedConfig = requires {
  typename Config::Result;   // The gradient's dtype.
  bool{Config::kExactSums};  // The sums are rules::ExactSum.
  typename Config::Sum;      // Otherwise they are these.
};

template <FinishCapturedConfig Config>
struct FinishCaptured {
  using Params = FinishCapturedParams;
  using Result = typename Config::Result;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const i64 index = i64{blockIdx.x} * kThreads + threadIdx.x;
    if (index >= params.count) return;
    const float sum = Config::kExactSums
                          ? static_cast<const rules::ExactSum*>(params.sums)[index].value()
                          : static_cast<float>(static_cast<const typename Config::Sum*>(params.sums)[index]);
    static_cast<Result*>(params.gradient)[index] =
        ptx::narrow<Result>(has_any_fault(params.state) ? ptx::not_a_number() : sum);
  }
};

}  // namespace foveal::passes
