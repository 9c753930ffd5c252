// The arguments of the small kernels that run before and after an attention kernel.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"
#include "kernels/softmax/results.h"

namespace foveal::passes {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / 32;

struct SummariseColumnsParams {
  rules::ColumnMask mask{};
  rules::Origin origin{};
  int tile_keys = 0;
  MaskTables tables{};
};

struct ClassifyDenseParams {
  BroadcastTensor mask{};
  rules::BroadcastShape shape{};
  int tile_queries = 0;
  int tile_keys = 0;
  rules::TileClass* classes = nullptr;
};

struct PlanWorkParams {
  Attention attention{};
  Schedule schedule{};
  /// If given, the pass is a repeat, and has work only if one of these reports crosstalk.
  const ScheduleState* repeats[2] = {};
};

/// A large batch is planned by this many threads.
inline constexpr int kMostPlanningThreads = 1024;

inline constexpr int kMergingThreads = 256;

struct MergePartsParams {
  /// For gradients, one with no sinks, scales or packed heads.
  Attention attention{};
  /// Counts the parts. Null if there are `part_count`.
  const ScheduleState* state = nullptr;
  int part_count = 0;
  const Work* works = nullptr;
  int tile_rows = 0;
  bool owns_keys = false;
  /// How many of the two below there are. Each has blocks of its own.
  int tensors = 1;
  ForwardParts parts[2] = {};
  ForwardResults results[2] = {};
};

/// The extent of a tensor. A packed one has a single batch entry.
struct Extent {
  int batch_size = 0;
  int inner_size = 1;
  int rows = 0;
  int heads = 0;
};

struct CopyRowsParams {
  /// One thread copies this many channels.
  static constexpr int kChannels = 8;

  Rows source{};
  Rows destination{};
  Extent extent{};
};

struct FillPaddingParams {
  /// One block looks at this many rows.
  static constexpr int kRows = 64;

  rules::Sequences sequences{};
  bool keys = false;
  int heads = 0;
  /// Tells whether sequences overlap; null if they cannot.
  const ScheduleState* state = nullptr;
  /// For each sequence, whether its key_indices are at fault; null if there are none.
  const int* faults = nullptr;
  /// Filled with zeros.
  Rows values[2] = {};
  Rows lse{};
  Rows stats{};
  bool largest_score = false;
  rules::HeadValues sinks{};
  rules::PageTable pages{};
  rules::Band band{};
  /// The first blocks look at the pages, and this many at those of each sequence.
  int page_check_shares = 0;

  [[nodiscard]] FOVEAL_PORTABLE int page_checks() const { return sequences.batch_size * page_check_shares; }
};

/// A run of 16-byte pieces in the workspace.
struct Pieces {
  void* data = nullptr;
  i64 count = 0;
};

struct PrepareIndicesParams {
  rules::Sequences sequences{};
  bool backward = false;
  ScheduleState* state = nullptr;
  Pieces cleared[3] = {};
};

struct PreprocessParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  TermSources sources{};
  /// No earlier kernel writes the sources, so this one can run beside those that plan.
  bool reads_only_inputs = false;
};

struct PostprocessDqParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  Rows grad_q{};
};

struct FinishBiasGradientParams {
  BiasSums sums{};
  BroadcastTensor gradient{};
  rules::BroadcastShape shape{};
  const ScheduleState* state = nullptr;
};

struct RowGradientParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  Rows grad_lse{};
  bool of_sinks = false;
  BroadcastTensor gradient{};
  rules::BroadcastShape shape{};
  const ScheduleState* state = nullptr;
};

}  // namespace foveal::passes
