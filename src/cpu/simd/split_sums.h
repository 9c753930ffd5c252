// What decoding sums for each of its rows over some of the keys, and how two such sums are merged.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/problem.h"
#include "cpu/schedule/splits.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// A task's rows: each query of its first head, then of its second, and so on.
struct DecodeRows {
  DecodeRows(const core::Problem& problem, const DecodeTask& task)
      : sequence(problem.sequences[task.batch]), heads(task.heads), strip{{0, sequence.queries.length}} {}

  [[nodiscard]] int first_of(int head) const { return (head - heads.begin) * strip.queries.size(); }
  [[nodiscard]] int count() const { return first_of(heads.end); }

  rules::Sequence sequence;
  Interval heads;
  Strip strip;
};

/// The online softmax's m, l and O for some rows, in memory owned elsewhere.
class SplitSums {
 public:
  using Storage = Floats<std::size_t{kMaxDecodeRows} * split_sums_pitch(core::kMaxHeadSize)>;

  SplitSums(float* floats, int rows, int channels)
      : floats_{floats, split_sums_pitch(channels)}, rows_(rows), channels_(channels) {}

  /// The sums that follow these in memory.
  [[nodiscard]] SplitSums next() const { return {floats_.at(rows_), rows_, channels_}; }

  /// A vector, whose lanes add up to l.
  [[nodiscard]] float* totals(int row) const { return floats_.at(row); }
  [[nodiscard]] float& row_max(int row) const { return *floats_.at(row, kCacheLineFloats); }
  /// O, before it is divided by l.
  [[nodiscard]] Matrix values(int first_row) const { return floats_.from(first_row, 2 * kCacheLineFloats); }

  void clear() const {
    std::fill(floats_.at(0), floats_.at(rows_), 0.F);
    for (int row = 0; row < rows_; ++row) row_max(row) = -kInfinity;
  }

  /// Makes a row ready for scores up to `score`, and returns what to subtract from them.
  [[nodiscard]] float admit(int row, float score) const {
    if (score > row_max(row)) {
      // Until there is a score, there is nothing but 0 or NaN to rescale.
      if (row_max(row) != -kInfinity) rescale(row, exp(broadcast(row_max(row) - score)));
      row_max(row) = score;
    }
    // A row that has seen no key yet would compute -inf - -inf.
    return row_max(row) == -kInfinity ? 0 : row_max(row);
  }

  void add(const SplitSums& other) const {
    for (int row = 0; row < rows_; ++row) {
      const Vector factor = exp(broadcast(other.row_max(row) - admit(row, other.row_max(row))));
      store(totals(row), multiply_add(load(other.totals(row)), factor, load(totals(row))));
      float* const to = values(row).data;
      const float* const from = other.values(row).data;
      for (int at = 0; at < channels_; at += kLanes) {
        store(to + at, multiply_add(load(from + at), factor, load(to + at)));
      }
    }
  }

  /// O /= l. Returns l.
  [[nodiscard]] float normalise(int row) const {
    const float total = sum_of_lanes(load(totals(row)));
    float* const sums = values(row).data;
    for (int at = 0; at < channels_; at += kLanes) {
      store(sums + at, total == 0 ? Vector{} : load(sums + at) / total);
    }
    return total;
  }

 private:
  void rescale(int row, Vector factor) const {
    store(totals(row), load(totals(row)) * factor);
    float* const sums = values(row).data;
    for (int at = 0; at < channels_; at += kLanes) store(sums + at, load(sums + at) * factor);
  }

  Matrix floats_;
  int rows_;
  int channels_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
