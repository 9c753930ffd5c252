// The fp32 matrices that the kernels work on.
//
// A block of queries is cut into panels two vectors wide and held transposed, so that each lane is one query.
// The softmax then needs no sums across lanes, and keys and values, which enter products one number at a
// time, need neither transposing nor padding. Decoding has too few queries for that, and gives lanes to keys.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/problem.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelQueries = kPanelVectors * kLanes;
inline constexpr int kMaxPanels = kMaxBlockQueries / kPanelQueries;
static_assert(kMinBlockQueries % kPanelQueries == 0);

/// Rows of floats, `pitch` apart, in memory owned elsewhere.
struct Matrix {
  float* data;
  i64 pitch;

  [[nodiscard]] float* at(int row, int column = 0) const { return data + row * pitch + column; }
  [[nodiscard]] Matrix from(int row, int column = 0) const { return {at(row, column), pitch}; }
};

template <std::size_t Size>
struct alignas(kCacheLineBytes) Floats : std::array<float, Size> {};

/// One number for each query of a block.
using PerQuery = Floats<kMaxBlockQueries>;

/// A row for each key of a tile, holding channels or queries. The pitch is a constant, so that a product
/// reaches all its rows through one pointer.
class KeyRows {
 public:
  static constexpr int kPitch = pitch_for(std::max(core::kMaxHeadSize, kMaxBlockQueries));

  Matrix matrix() { return {floats_.data(), kPitch}; }

 private:
  Floats<std::size_t{kTileKeys} * kPitch> floats_;
};

/// [key, query] of one panel.
class PanelTile {
 public:
  Matrix matrix() { return {floats_.data(), kPanelQueries}; }

 private:
  Floats<std::size_t{kTileKeys} * kPanelQueries> floats_;
};

/// A row of channels for each query of a block.
class QueryRows {
 public:
  Matrix matrix(int channels) { return {floats_.data(), pitch_for(channels)}; }

 private:
  Floats<std::size_t{kMaxBlockQueries} * pitch_for(core::kMaxHeadSize)> floats_;
};

/// A column of channels for each query of a block. Each panel is contiguous.
class QueryPanels {
 public:
  Matrix panel(int index, int channels) {
    return {floats_.data() + i64{index} * round_up(channels, 4) * kPanelQueries, kPanelQueries};
  }

  void clear(int panels, int channels) { std::fill(floats_.data(), panel(panels, channels).data, 0.F); }

 private:
  Floats<std::size_t{kMaxBlockQueries} * core::kMaxHeadSize> floats_;
};

/// Where one panel lies.
struct Panel {
  Panel(Interval block, int panel_index)
      : index(panel_index),
        offset(index * kPanelQueries),
        queries{block.begin + offset, lesser(block.begin + offset + kPanelQueries, block.end)} {}

  static int count(Interval block) { return ceil_div(block.size(), kPanelQueries); }

  /// The lanes to compute: the queries, and harmless filling up to a whole vector.
  [[nodiscard]] int lanes() const { return round_up(queries.size(), kLanes); }

  /// The positions of a vector of its tile.
  [[nodiscard]] Integers queries_at(int /*row*/, int lane) const {
    return counting_from(queries.begin + lane);
  }
  static Integers keys_at(Interval keys, int row, int /*lane*/) { return Integers{} + (keys.begin + row); }
  static float* element(Matrix tile, int query, int key) { return tile.at(key, query); }

  int index;
  /// Of its first query, within the block.
  int offset;
  /// Within the sequence.
  Interval queries;
};

/// The few queries of one head in decoding. Its tile is [query, key], so each lane is a key.
struct Strip {
  [[nodiscard]] Integers queries_at(int row, int /*lane*/) const {
    return Integers{} + (queries.begin + row);
  }
  static Integers keys_at(Interval keys, int /*row*/, int lane) { return counting_from(keys.begin + lane); }
  static float* element(Matrix tile, int query, int key) { return tile.at(query, key); }

  Interval queries;
};

/// Multiplies rows by an fp8 cache's scale, if it has one. K's goes into the queries and V's into the output,
/// which are far fewer than the keys.
inline void apply_cache_scale(const rules::HeadValues& scales, Group group, Matrix matrix, int rows,
                              int columns) {
  if (!scales.given()) return;
  const float scale = scales.at(group.batch, group.key_head);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes) {
      store(matrix.at(row, column), load(matrix.at(row, column)) * scale);
    }
  }
}

/// Replaces each vector of a panel's [key, query] tile with function(vector, row, first lane).
template <class Function>
[[gnu::always_inline]] inline void update(Matrix tile, const Panel& panel, Interval keys, Function function) {
  const int lanes = panel.lanes();
  for (int row = 0; row < keys.size(); ++row) {
    for (int lane = 0; lane < kPanelQueries; lane += kLanes) {
      if (lane < lanes) store(tile.at(row, lane), function(load(tile.at(row, lane)), row, lane));
    }
  }
}

/// The same for a strip's [query, key] tile.
template <class Function>
[[gnu::always_inline]] inline void update(Matrix tile, const Strip& strip, Interval keys, Function function) {
  for (int row = 0; row < strip.queries.size(); ++row) {
    for (int lane = 0; lane < keys.size(); lane += kLanes) {
      store(tile.at(row, lane), function(load(tile.at(row, lane)), row, lane));
    }
  }
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
