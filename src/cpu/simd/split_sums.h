// What decoding sums for each of its rows over some of the keys, and how two such sums are merged.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/problem.h"
#include "cpu/schedule/splits.h"
#include "cpu/simd/online_softmax.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// A task's rows: each query of its first head, then of its second, and so on.
struct DecodeRows {
  DecodeRows(const rules::Sequence& own_sequence, Interval own_heads, Interval queries)
      : sequence(own_sequence), heads(own_heads), strip{queries} {}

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

  [[nodiscard]] float& row_sum(int row) const { return *floats_.at(row, 0); }
  [[nodiscard]] float& row_max(int row) const { return *floats_.at(row, 1); }
  /// In merged sums: the same as m, but for the sink.
  [[nodiscard]] float& largest_score(int row) const { return *floats_.at(row, 2); }
  /// O, before it is divided by l.
  [[nodiscard]] Matrix values(int first_row) const { return floats_.from(first_row, kCacheLineFloats); }

  void clear() const {
    std::fill(floats_.at(0), floats_.at(rows_), 0.F);
    for (int row = 0; row < rows_; ++row) row_max(row) = largest_score(row) = -kInfinity;
  }

  /// One step of the online softmax for one row: P = exp(factor * S - m) in place, and l = exp(m_before - m)
  /// * l + sum(P). Returns exp(m_before - m), by which O must be multiplied. Lanes past the last key may hold
  /// anything. Given `repeats`, each key counts that often.
  [[nodiscard]] float softmax_step(int row, float* scores, int keys, float factor,
                                   const float* repeats = nullptr) const {
    Vector largest = broadcast(-kInfinity);
    for (int key = 0; key < keys; key += kLanes) {
      const Vector scaled = counting_from(key) < keys ? load(scores + key) * factor : broadcast(-kInfinity);
      store(scores + key, scaled);
      largest = max(scaled, largest);
    }
    const float earlier = row_max(row);
    row_max(row) = greater(earlier, largest_lane(largest));
    const BelowRowMax below_max(broadcast(row_max(row)));
    Vector totals{};
    for (int key = 0; key < keys; key += kLanes) {
      Vector p = below_max(load(scores + key));
      if (repeats != nullptr) p *= load(repeats + key);
      store(scores + key, p);
      totals += p;
    }
    // Most tiles keep the row max. If that is still -inf, there is nothing but 0 or NaN to rescale.
    const Vector rescale = row_max(row) == earlier ? broadcast(1) : below_max(broadcast(earlier));
    row_sum(row) = multiply_add(broadcast(row_sum(row)), rescale, broadcast(sum_of_lanes(totals)))[0];
    return rescale[0];
  }

  void add(const SplitSums& split) const {
    for (int row = 0; row < rows_; ++row) {
      const MergeWeights merged(broadcast(row_max(row)), broadcast(split.row_max(row)));
      row_max(row) = merged.row_max()[0];
      largest_score(row) = greater(largest_score(row), split.row_max(row));
      row_sum(row) = merged(broadcast(row_sum(row)), broadcast(split.row_sum(row)))[0];
      float* const to = values(row).data;
      const float* const from = split.values(row).data;
      for (int at = 0; at < channels_; at += kLanes) store(to + at, merged(load(to + at), load(from + at)));
    }
  }

  /// O /= l
  void normalise(int row) const {
    const float total = row_sum(row);
    float* const sums = values(row).data;
    for (int at = 0; at < channels_; at += kLanes) {
      store(sums + at, total == 0 ? Vector{} : load(sums + at) / total);
    }
  }

 private:
  Matrix floats_;
  int rows_;
  int channels_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
