// What is compiled once for each instruction set, and the choice among them.
#pragma once

#include <array>
#include <span>

#include "core/problem.h"
#include "cpu/functions/captured_sums.h"
#include "cpu/masks/head_mask.h"
#include "cpu/schedule/splits.h"
#include "cpu/sums/head_sums.h"
#include "cpu/sums/key_sums.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// What one head's backward pass adds to. No other thread touches the same elements meanwhile.
struct SharedSums {
  /// Covers the block's keys.
  const KeySums& keys;
  std::array<HeadSums, 2> bias;
  HeadSums sinks;
  /// The exception, which all threads share.
  const CapturedSums& captured;
};

struct Kernels {
  const char* name;
  /// Writes the block's rows of out, lse and stats.
  void (*forward)(const core::ForwardProblem& problem, const MaskSummary& masks, const QueryBlock& block,
                  int head);
  /// Writes the task's rows of out, lse and stats, or else its sums in `kept`.
  void (*decode)(const core::ForwardProblem& problem, const MaskSummary& masks, const DecodeTask& task,
                 float* kept);
  /// Writes the task's rows from the sums that others have left in `kept`.
  void (*merge_splits)(const core::ForwardProblem& problem, const DecodeTask& task, float* kept);
  /// Writes the block's rows of dQ, and adds to `sums`.
  void (*backward)(const core::BackwardProblem& problem, const MaskSummary& masks, const QueryBlock& block,
                   int head, const SharedSums& sums);
  /// The two passes under key_indices, for heads that share a key head. `sums` has an entry for each.
  void (*indexed_forward)(const core::ForwardProblem& problem, int batch, int query, Interval heads);
  void (*indexed_backward)(const core::BackwardProblem& problem, int batch, Interval queries, Interval heads,
                           std::span<const SharedSums> sums);
  /// Adds up `parts` in order and writes those keys' rows of dK and dV. A key in no part, or out of use, gets
  /// zeros.
  void (*store_key_gradients)(const core::BackwardProblem& problem, Group group, Interval keys,
                              std::span<const KeySums> parts);
};

extern const Kernels kBaselineKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

/// The widest that this CPU runs and FOVEAL_CPU_ISA allows. Chosen once, so that both passes round alike.
const Kernels& chosen_kernels();

}  // namespace foveal::cpu
