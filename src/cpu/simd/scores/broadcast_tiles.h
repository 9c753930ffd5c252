// Moves a panel's tile of a bias, a dense mask or a bias gradient. The caller's tensor is [query, key], the
// tile is [key, query], and nothing outside those queries and keys is touched.
#pragma once

#include <cstddef>

#include "core/problem.h"
#include "cpu/schedule/splits.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/sums/head_sums.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tiling.h"
#include "rules/portable.h"
#include "rules/sequences.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

class BroadcastTiles {
 public:
  /// The result lasts until the next call.
  Matrix read(const InputHead& tensor, const Panel& panel, Interval keys) {
    const InputHead from = tensor.from_channel(keys.begin);
    const Matrix tile = tile_.matrix();
    if (tensor.tensor.strides.row != 0) {
      load_panel(from, panel, keys.size(), rows(), tile);
      return tile;
    }
    load_rows(from, {0, 1}, keys.size(), rows());
    for (int row = 0; row < keys.size(); ++row) {
      const Vector same = broadcast(rows_[row]);
      for (int lane = 0; lane < kPanelQueries; lane += kLanes) store(tile.at(row, lane), same);
    }
    return tile;
  }

  /// A strip's tile lies as the tensor does.
  Matrix read(const InputHead& tensor, const Strip& strip, Interval keys) {
    load_rows(tensor.from_channel(keys.begin), strip.queries, keys.size(), rows());
    return rows();
  }

  /// Adds `tile` to `sums`, after summing it along the axes that they are broadcast over.
  void add(Matrix tile, const Panel& panel, Interval keys, const HeadSums& sums,
           const rules::Sequence& sequence, int head) {
    Interval queries = panel.queries;
    int key_count = keys.size();
    if (sums.rows.strides.channel == 0) {
      sum_rows(tile, key_count, panel.lanes(), tile_.matrix());
      tile = tile_.matrix();
      key_count = 1;
    }
    transpose(tile, key_count, queries.size(), rows());
    if (sums.rows.strides.row == 0) {
      sum_rows(rows(), queries.size(), key_count, rows());
      queries = {0, 1};
    }
    const OutputHead to = OutputHead(sums.rows, sequence, {}, head).from_channel(keys.begin);
    sums.with_element([&]<class Element>(Element) { add_rows_of<Element>(rows(), key_count, to, queries); });
  }

 private:
  Matrix rows() { return {rows_.data(), kTileKeys}; }

  /// Writes the first row of `to`, in whole vectors.
  static void sum_rows(Matrix from, int rows, int columns, Matrix to) {
    for (int column = 0; column < columns; column += kLanes) {
      Vector sum{};
      for (int row = 0; row < rows; ++row) sum += load(from.at(row, column));
      store(to.at(0, column), sum);
    }
  }

  Floats<std::size_t{greater(kPanelQueries, kFewQueries)} * kTileKeys> rows_;
  PanelTile tile_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
