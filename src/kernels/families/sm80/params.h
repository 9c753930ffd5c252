// The arguments of the kernels that run on every GPU from Ampere on.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"
#include "kernels/softmax/results.h"

namespace foveal::sm80 {

/// Room for what a block keeps in shared memory beside its tiles and their terms.
inline constexpr int kControlBytes = 1280;

struct ForwardParams {
  Attention attention{};
  Schedule schedule{};
  Rows q{};
  Rows k{};
  Rows v{};
  ForwardResults results{};
  ForwardParts parts{};
  /// Those of an fp8 cache that has one for each token.
  Rows k_scales{};
  Rows v_scales{};
};

/// The gradients begin at the first channel that the kernel computes.
struct BackwardParams {
  Attention attention{};
  Schedule schedule{};
  Rows q{};
  Rows k{};
  Rows v{};
  Rows grad_out{};
  Rows grad_lse{};
  BackwardWorkspace workspace{};
  Rows grad_q{};
  Rows partial_grad_q{};
  KeyGradients key_gradients{};
};

}  // namespace foveal::sm80
