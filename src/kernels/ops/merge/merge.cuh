// Joins results over disjoint keys. A thread takes a few channels of one row of every part.
#pragma once

#include "kernels/ops/merge/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/tiles/channels.cuh"
#include "rules/merge.h"

namespace foveal::merging {

template <class Config>
concept MergeConfig = requires {
  typename Config::Element;  // The dtype of the parts' outputs.
  typename Config::Result;   // The merged output's dtype.
  int{Config::kParts};       // How many results it joins.
  int{Config::kWidth};       // The channels that a thread takes.
};

template <MergeConfig Config>
class Merge {
 public:
  using Params = merging::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    Unravel<u64> unravel{u64{blockIdx.x} * kThreads + threadIdx.x};
    const int channel = unravel(params.result.out.width / kWidth) * kWidth;
    const int head = unravel(params.heads);
    const int row = unravel(params.rows);
    if (unravel.rest >= static_cast<u64>(params.batch_size)) return;
    const rules::Sequence entry{.outer = static_cast<int>(unravel.rest)};

    // Empty parts are loaded too, so that no load waits for an LSE.
    Piece pieces[kParts];
    FOVEAL_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Rows& out = params.parts[part].out;
      pieces[part] =
          Piece::template load<typename Config::Element>(out, out.strides.offset(entry, head, row), channel);
    }
    const rules::PartWeights<kParts, Math> weights(
        kParts, [&](int part) { return *params.parts[part].lse.row<float>(entry, head, row); });

    Piece sums;
    FOVEAL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      sums.values[i] = weights.zero();
      FOVEAL_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const float sum = ptx::fused(weights[part], pieces[part].values[i], sums.values[i]);
        sums.values[i] = weights.is_empty(part) ? sums.values[i] : sum;
      }
    }
    const auto& [out, lse] = params.result;
    sums.template store<typename Config::Result>(out, out.strides.offset(entry, head, row), channel);
    if (channel == 0) *lse.row<float>(entry, head, row) = weights.lse();
  }

 private:
  static constexpr int kParts = Config::kParts;
  static constexpr int kWidth = Config::kWidth;
  using Piece = Channels<kWidth>;

  struct Math {
    FOVEAL_DEVICE static float exp(float x) { return ptx::exp2(x * kLog2E); }
    FOVEAL_DEVICE static float log(float x) { return ptx::log2(x) * kLn2; }
    FOVEAL_DEVICE static float lowest() { return -ptx::infinity(); }
  };
};

}  // namespace foveal::merging
