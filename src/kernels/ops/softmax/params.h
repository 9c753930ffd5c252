// The argument of the softmax kernels.
#pragma once

#include "rules/softmax.h"

namespace foveal::softmax {

/// Division as a multiplication and a shift.
struct Divisor {
  u64 value = 1;
  u32 multiplier = 1;
  u32 shift = 0;

  /// The bound on a 32-bit dividend, and on a divisor that it is divided by.
  static constexpr u64 kNarrowLimit = u64{1} << 31;

  FOVEAL_PORTABLE static constexpr Divisor of(u64 value) {
    if (value > kNarrowLimit) return {.value = value};
    u32 shift = 0;
    while ((u64{1} << shift) < value) ++shift;
    return {value, static_cast<u32>((((u64{1} << shift) - value) << 32) / value + 1), shift};
  }

  [[nodiscard]] FOVEAL_PORTABLE constexpr u32 quotient(u32 dividend) const {
    return (static_cast<u32>(u64{dividend} * multiplier >> 32) + dividend) >> shift;
  }
  [[nodiscard]] FOVEAL_PORTABLE constexpr u64 quotient(u64 dividend) const { return dividend / value; }
};

struct Axis {
  Divisor size{};
  rules::SoftmaxOffsets step{};
};

inline constexpr int kMinRowThreads = 4;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr int kMaxClusterBlocks = 8;

/// Who holds a row. Only the launch says so, which lets one kernel serve every length.
struct RowTiling {
  /// A power of two up to 64, or whole warps that fill their blocks.
  int row_threads = 0;
  int block_threads = 0;
  int block_rows = 1;
  /// Above this many bits, a thread's index in its block counts rows.
  int thread_bits = 0;
  /// A row has 2^cluster_bits blocks.
  int cluster_bits = 0;
  /// The lanes that merge the summaries of a row's warps: a power of two from kMinRowThreads to 32.
  int merging_lanes = 0;
  /// With a fringe, a row's body starts on a multiple of this many keys: a power of two up to `row_threads`.
  int body_alignment = 1;
  /// If not 0, a row's first thread prefetches the row that many later.
  int rows_ahead = 0;
};

struct Params {
  static constexpr int kMaxAxes = 8;

  const void* input = nullptr;
  const void* partner = nullptr;
  void* result = nullptr;
  u64 rows = 0;
  int keys = 0;
  float scale = 1;
  i64 diagonal = 0;
  RowTiling tiling{};
  rules::SoftmaxOffsets key_step{};
  /// The axes that number the rows, in the order in which blocks take them.
  int axis_count = 0;
  Axis axes[kMaxAxes]{};
};

}  // namespace foveal::softmax
