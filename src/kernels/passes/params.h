// The arguments of the small kernels that run before and after an attention kernel.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"
#include "kernels/softmax/results.h"
#include "rules/query_scales.h"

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
  /// Null if the tiles are not to be packed.
  u32* visible_slots = nullptr;
  bool owns_keys = false;
};

struct ClassifyFunctionParams {
  /// Its block_classes are the result.
  Attention attention{};
  /// The blocks of the mask that a block of threads takes, and how many of those share a row.
  int rows_at_once = 1;
  int columns_at_once = 1;
  int shares = 1;
};

/// An entry of a mask's lists, in a chain of those that name the same block of keys.
struct alignas(8) BlockLink {
  /// For each block, so that a warp's lanes can follow one each.
  static constexpr int kChains = 32;

  /// Counts from 1; 0 ends the chain.
  int next;
  /// The block of queries * TileLists::members + the member, or the complement of that for a whole block.
  int source;
};

struct ListBlocksParams {
  /// Its mask_tables.lists are the result.
  Attention attention{};
  bool owns_keys = false;
  int streamed_rows = 0;
  int list_count = 0;
  /// For tiles in all lists. Tiles of queries have equal shares of it. Tiles of keys take what they need.
  int room = 0;
  int* taken = nullptr;
  /// For tiles of keys: the mask's rows in all, a link for each of their slots, and where the chains begin.
  int block_rows = 0;
  BlockLink* links = nullptr;
  int* chains = nullptr;
};

struct PlanWorkParams {
  Attention attention{};
  Schedule schedule{};
  /// If given, the pass is a repeat, and has work only if one of these reports crosstalk.
  const ScheduleState* repeats[2] = {};
};

/// The blocks that share a tile in pack_function.cuh.
inline constexpr int kPackingShares = 8;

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
  /// One thread copies a few pieces of this many channels.
  static constexpr int kChannels = 8;
  static constexpr int kPieces = 4;
  /// The axis along which the source is nearest to contiguous. Neighbouring threads go along it.
  enum class Axis : unsigned char { channels, heads, rows };

  Rows source{};
  Rows destination{};
  Extent extent{};
  Axis fastest = Axis::channels;
  /// Whether each piece of the destination is whole, contiguous and aligned.
  bool stores_vectors = false;
  /// For fp8 queries that are widened. `boundaries` are those of packed sequences.
  rules::QueryScales scales{};
  rules::IndexArray boundaries{};
  int sequences = 0;

  [[nodiscard]] FOVEAL_PORTABLE int threads_in_row() const {
    return ceil_div(destination.width, kChannels * kPieces);
  }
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
  /// Something small that the next kernels need as zeros.
  Pieces cleared{};
};

struct PostprocessDqParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  Rows grad_q{};
};

struct FinishCapturedParams {
  const void* sums = nullptr;
  void* gradient = nullptr;
  i64 count = 0;
  const ScheduleState* state = nullptr;
};

struct FinishBiasGradientParams {
  /// For each thread.
  static constexpr int kKeys = 16;

  BiasSums sums{};
  BroadcastTensor gradient{};
  rules::BroadcastShape shape{};
  const ScheduleState* state = nullptr;
};

struct MergeRowSumsParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  Rows grad_lse{};
  /// Counts the parts. Null if every block has one.
  const ScheduleState* state = nullptr;
  const Work* works = nullptr;
};

struct RowGradientParams {
  Attention attention{};
  BackwardWorkspace workspace{};
  Rows grad_lse{};
  bool of_sinks = false;
  bool has_score_function = false;
  BroadcastTensor gradient{};
  rules::BroadcastShape shape{};
  const ScheduleState* state = nullptr;
};

}  // namespace foveal::passes
