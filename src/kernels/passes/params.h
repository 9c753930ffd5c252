// The arguments of the small kernels that run before and after an attention kernel.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"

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
};

/// Blocks are few, so each needs many loads in flight.
inline constexpr int kMergingThreads = 1024;

struct MergePartsParams {
  rules::Sequences sequences{};
  Schedule schedule{};
  /// A partial of width 0 is not there.
  Rows partials[2] = {};
  Rows results[2] = {};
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
  /// Filled with zeros.
  Rows values[2] = {};
  Rows lse{};
  Rows stats{};
  rules::HeadValues sinks{};
  rules::PageTable pages{};
  rules::Band band{};

  /// The first blocks look at one sequence's pages each.
  [[nodiscard]] FOVEAL_PORTABLE int page_checks() const { return pages.given() ? sequences.batch_size : 0; }
};

struct PreprocessParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  TermSources sources{};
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
