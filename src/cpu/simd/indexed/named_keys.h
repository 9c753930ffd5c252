// Walks through the keys that one query names, a tile at a time, and gathers their rows.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "core/problem.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/transpose.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tensors/elements.h"
#include "cpu/tensors/key_tile.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// A row for each head of a tile, holding channels or keys.
using HeadTile = KeyRows;
static_assert(kIndexedHeads <= kTileKeys);

/// [channel, key]
class KeyColumns {
 public:
  Matrix matrix() { return {floats_.data(), kTileKeys}; }

 private:
  Floats<std::size_t{core::kMaxHeadSize} * kTileKeys> floats_;
};

struct NamedKeyScratch {
  KeyRows k;
  KeyRows v;
  KeyColumns k_columns;
  KeyColumns v_columns;
};

class NamedKeys {
 public:
  NamedKeys(const core::Problem& problem, const rules::Sequence& sequence, int query, int key_head,
            NamedKeyScratch& scratch)
      : problem_(problem),
        sequence_(sequence),
        query_(query),
        key_head_(key_head),
        seen_(problem.band_of(sequence).keys_of(query)),
        scratch_(scratch) {}

  /// Moves on to the next tile, if there is one. Entries that name no key in the query's band take no room.
  /// Nor does a key that the tile has already: the roundings of a sum of equal terms would not cancel.
  bool advance() {
    row_of_hash_.fill(kNoRow);
    for (count_ = 0; count_ < kTileKeys && slot_ < problem_.key_indices.count; ++slot_) {
      const i64 key = problem_.key_index(sequence_, query_, key_head_, slot_);
      if (key >= seen_.begin && key < seen_.end) include(static_cast<int>(key));
    }
    if (count_ > 0) gather();
    return count_ > 0;
  }

  [[nodiscard]] int count() const { return count_; }
  /// Their positions. A whole vector may be read from any multiple of kLanes.
  [[nodiscard]] std::span<const int> keys() const { return {keys_.data(), static_cast<std::size_t>(count_)}; }

  /// How often each was named.
  [[nodiscard]] const float* repeats() const { return repeats_.data(); }

  /// [key, channel]
  [[nodiscard]] Matrix k() const { return scratch_.k.matrix(); }
  [[nodiscard]] Matrix v() const { return problem_.values_are_keys() ? k() : scratch_.v.matrix(); }

  /// [channel, key]
  [[nodiscard]] Matrix k_columns() const { return scratch_.k_columns.matrix(); }
  [[nodiscard]] Matrix make_v_columns() const {
    if (problem_.values_are_keys()) return k_columns();
    to_columns(v(), problem_.value_size, scratch_.v_columns.matrix());
    return scratch_.v_columns.matrix();
  }

 private:
  static constexpr std::uint8_t kNoRow = 255;
  static_assert(kTileKeys < kNoRow);

  void include(int key) {
    auto hash = static_cast<std::uint8_t>(static_cast<u32>(key) * 0x9e3779b1 >> 24);
    while (row_of_hash_[hash] != kNoRow && keys_[row_of_hash_[hash]] != key) ++hash;
    if (row_of_hash_[hash] == kNoRow) {
      row_of_hash_[hash] = static_cast<std::uint8_t>(count_);
      keys_[count_] = key;
      repeats_[count_++] = 0;
    }
    ++repeats_[row_of_hash_[hash]];
  }

  void gather() const {
    const KeyTile tile(problem_, sequence_, keys());
    if (problem_.has(Features::mixed_keys)) {
      load_mixed_keys(tile);
    } else {
      load_rows(tile.k(key_head_), tile.rows(), problem_.head_size, k());
    }
    if (!problem_.values_are_keys()) load_rows(tile.v(key_head_), tile.rows(), problem_.value_size, v());
    to_columns(k(), problem_.head_size, k_columns());
  }

  /// k = [narrow * scales, tail]
  void load_mixed_keys(const KeyTile& tile) const {
    const auto& [narrow, scales, tail] = problem_.mixed_keys;
    const int width = problem_.narrow_size;
    const int run = problem_.scaled_run;
    load_rows(tile.of(narrow, key_head_), tile.rows(), width, k());
    load_rows(tile.of(tail, key_head_), tile.rows(), problem_.head_size - width, k().from(0, width));
    const TileRows factors = tile.of(scales, key_head_);
    for (int row = 0; row < count_; ++row) {
      for (int first = 0; first < width; first += run) {
        const i64 at = first / run * scales.strides.channel;
        const float factor = scales.dtype == DType::uint8
                                 ? power_of_two(factors.at<const std::uint8_t>(row)[at])
                                 : factors.at<const float>(row)[at];
        with_element(tail.dtype, [&]<class Element>(Element) {
          for (float& value : std::span(k().at(row, first), run))
            value = Element::widen(Element::narrow(value * factor));
        });
      }
    }
  }

  /// The e8m0 format.
  static float power_of_two(int biased) {
    return biased == 255 ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.F, biased - 127);
  }

  void to_columns(Matrix rows, int channels, Matrix columns) const {
    for (int first = 0; first < count_; first += kLanes)
      transpose_vectors(rows.from(first), channels, columns.from(0, first));
  }

  const core::Problem& problem_;
  const rules::Sequence& sequence_;
  int query_;
  int key_head_;
  Interval seen_;
  NamedKeyScratch& scratch_;
  int slot_ = 0;
  int count_ = 0;
  std::array<int, kTileKeys> keys_{};
  std::array<float, kTileKeys> repeats_{};
  std::array<std::uint8_t, 256> row_of_hash_{};
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
