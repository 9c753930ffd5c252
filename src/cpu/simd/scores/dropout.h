// Applies dropout to a tile.
#pragma once

#include <array>
#include <optional>

#include "core/problem.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tiling.h"
#include "rules/dropout.h"
#include "rules/portable.h"
#include "rules/sequences.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// Does nothing if the call has no dropout.
class TileDropout {
 public:
  TileDropout(const core::Problem& problem, const rules::Sequence& sequence, int head) {
    if (!problem.dropout.given()) return;
    rule_.emplace(problem.dropout, problem.sequences.origin, sequence, head);
    gain_ = problem.dropout.gain();
  }

  /// Draws the keep bits for `apply`. Panels narrower than a word's square share their draw.
  void draw(const Panel& panel, Interval keys) {
    const int first_query = panel.queries.begin / kQueries * kQueries;
    if (!rule_ || (first_query == first_query_ && keys.begin == first_key_)) return;
    first_query_ = first_query;
    first_key_ = keys.begin;
    draw_words(*rule_);
  }

  /// Zeroes what is dropped and scales the rest.
  void apply(Matrix tile, const Panel& panel, Interval keys) const {
    if (!rule_) return;
    const float gain = gain_;
    const int first = panel.queries.begin - first_query_;
    update(tile, panel, keys, [=, this](Vector values, int row, int lane) {
      const auto bits = load_bits(&bits_[row / kSide][first + lane]);
      return (bits & 1U << rules::Dropout::bit_of(0, row)) != 0 ? values * gain : Vector{};
    });
  }

  /// A strip's tile is used once, so its bits are not kept.
  void draw_and_apply(Matrix tile, const Strip& strip, Interval keys) const {
    if (!rule_) return;
    for (int query = strip.queries.begin; query < strip.queries.end; ++query) {
      float* const weights = tile.at(query - strip.queries.begin);
      for (int first = 0; first < keys.size(); first += kSide) {
        const u32 word = rule_->word(query, keys.begin + first) >> rules::Dropout::bit_of(query, 0);
        for (int key = 0; key < kSide; ++key) {
          float& weight = weights[first + key];
          weight = (word & 1U << rules::Dropout::bit_of(0, key)) != 0 ? weight * gain_ : 0;
        }
      }
    }
  }

 private:
  /// A word lies in a square of this side, and holds two of its queries, half a side apart.
  static constexpr int kSide = 16;
  static constexpr int kHalf = kSide / 2;
  static constexpr int kQueries = round_up(kPanelQueries, kSide);
  static constexpr int kKeySquares = kTileKeys / kSide;

  [[gnu::flatten]] void draw_words(const rules::Dropout rule) {
    for (int square = 0; square < kKeySquares; ++square) {
      for (int top = 0; top < kQueries; top += kSide) {
        for (int query = top; query < top + kHalf; ++query) {
          const u32 word = rule.word(first_query_ + query, first_key_ + square * kSide);
          bits_[square][query] = word;
          bits_[square][query + kHalf] = word >> rules::Dropout::bit_of(kHalf, 0);
        }
      }
    }
  }

  std::optional<rules::Dropout> rule_;
  float gain_ = 1;
  int first_query_ = -1;
  int first_key_ = -1;
  /// Each query's word for each 16 keys, shifted so that its bits lie where those of query 0 do.
  std::array<std::array<u32, kQueries>, kKeySquares> bits_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
