// The arguments of the kernels for key_indices. The host fills them in, so this is plain C++.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"
#include "kernels/softmax/results.h"

namespace foveal::indexed {

/// The queries in a record of the backward workspace.
inline constexpr int kRecordQueries = 64;
/// Shared memory for the positions and scales of the keys in each stage, and for the tiles' alignment.
inline constexpr int kControlBytes = 1024;

/// What both passes take.
struct Params {
  Attention attention{};
  /// A kernel that finds an index at fault says so in `state`, and in its sequence's entry of `faults`.
  ScheduleState* state = nullptr;
  int* faults = nullptr;
  Rows q{};
  /// With mixed keys (core/problem.h), k is their narrow channels, and `tail` has the others.
  Rows k{};
  Rows v{};
  Rows tail{};
  /// An fp8 cache's scales for each token, or those of mixed keys.
  Rows k_scales{};
  Rows v_scales{};
};

struct ForwardParams : Params {
  ForwardResults results{};
};

struct BackwardParams : Params {
  Rows grad_out{};
  Rows grad_lse{};
  BackwardWorkspace workspace{};
  Rows grad_q{};
  /// Their elements are AtomicSums, and zero at first.
  KeyGradients key_sums{};
};

}  // namespace foveal::indexed
