// Turns a panel's or a strip's tile of dot products into scores. Each feature that a call uses is one short
// pass over the tile while it is in the first-level cache. Both passes go through here, so the backward sees
// the very scores that the forward did.
#pragma once

#include <type_traits>

#include "core/problem.h"
#include "cpu/grids.h"
#include "cpu/head_rows.h"
#include "cpu/masks.h"
#include "cpu/simd/grid_tiles.h"
#include "cpu/simd/score_math.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/vector.h"
#include "rules/score.h"
#include "rules/sequences.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct ScoreScratch {
  GridTiles grids;
  /// The softcap's derivative.
  PanelTile slopes;
};

class Scores {
 public:
  Scores(const core::Problem& problem, const rules::Sequence& sequence, int head, const HeadMask& mask,
         ScoreScratch& scratch)
      : problem_(problem),
        sequence_(sequence),
        head_(head),
        mask_(mask),
        scratch_(scratch),
        only_scaled_(!capped() && problem.score.alibi == rules::Alibi::none && !problem.bias[0].given &&
                     !problem.bias[1].given) {}

  /// Afterwards the scores are `tile` times the result, and -inf where a key is hidden. If scaling is all
  /// there is to do, it is left to the caller, who has to go through the tile anyway.
  template <class Queries>
  [[nodiscard]] float make(Matrix tile, const Queries& queries, Interval keys, TileClasses classes) {
    if (only_scaled_ && classes.together() == rules::TileClass::whole) return problem_.score.scale;
    capped() ? apply_terms<true>(tile, queries, keys) : apply_terms<false>(tile, queries, keys);
    for (const core::InputGrid& bias : problem_.bias) {
      if (bias.given) add_bias(bias, tile, queries, keys);
    }
    if (classes.band != rules::TileClass::whole) hide_by_band(tile, queries, keys);
    if (classes.columns != rules::TileClass::whole) hide_by_columns(tile, queries, keys);
    if (classes.dense != rules::TileClass::whole) hide_by_dense_mask(tile, queries, keys);
    return 1;
  }

  /// Turns the gradients of the scores last made into those of their dot products, but for the scale.
  void chain_to_dots(Matrix gradients, const Panel& panel, Interval keys) {
    if (!capped()) return;
    const Matrix slopes = scratch_.slopes.matrix();
    update(gradients, panel, keys,
           [=](Vector gradient, int row, int lane) { return gradient * load(slopes.at(row, lane)); });
  }

 private:
  [[nodiscard]] bool capped() const { return problem_.score.softcap != 0; }

  template <bool kSoftcap, class Queries>
  void apply_terms(Matrix tile, const Queries& queries, Interval keys) {
    using enum rules::Alibi;
    if (problem_.score.alibi == linear) return apply_rule<kSoftcap, linear>(tile, queries, keys);
    if (problem_.score.alibi == sqrt) return apply_rule<kSoftcap, sqrt>(tile, queries, keys);
    apply_rule<kSoftcap, none>(tile, queries, keys);
  }

  template <bool kSoftcap, rules::Alibi kAlibi, class Queries>
  [[gnu::flatten]] void apply_rule(Matrix tile, const Queries& queries, Interval keys) {
    const rules::Score<kSoftcap, kAlibi, ScoreMath> rule(problem_.score, sequence_, head_);
    const Matrix slopes = scratch_.slopes.matrix();
    // As much of the diagonal as fits is added exactly, so that a distance is rounded once.
    const auto near = static_cast<int>(clamped<i64>(sequence_.diagonal, -rules::kMaxRows, rules::kMaxRows));
    const auto far = static_cast<float>(sequence_.diagonal - near);
    update(tile, queries, keys, [=](Vector dots, int row, int lane) {
      const Lanes distance(__builtin_convertvector(queries.leads(keys, row, lane) + near, Vector) + far);
      Lanes slope(Vector{});
      const Vector scores = rule.apply(Lanes(dots), distance, slope).vector();
      if constexpr (kSoftcap && std::is_same_v<Queries, Panel>) store(slopes.at(row, lane), slope.vector());
      return scores;
    });
  }

  template <class Queries>
  Matrix read(const core::InputGrid& grid, const Queries& queries, Interval keys) {
    const core::InputRows rows = as_rows(grid);
    return scratch_.grids.read(InputHead(rows, sequence_, {}, head_), queries, keys);
  }

  template <class Queries>
  void add_bias(const core::InputGrid& grid, Matrix tile, const Queries& queries, Interval keys) {
    const Matrix bias = read(grid, queries, keys);
    update(tile, queries, keys,
           [=](Vector scores, int row, int lane) { return scores + load(bias.at(row, lane)); });
  }

  static Integers within(Integers positions, Interval interval) {
    return (positions >= interval.begin) & (positions < interval.end);
  }

  void hide_by_band(Matrix tile, const Panel& panel, Interval keys) const {
    const rules::BandMask band = mask_.band();
    const Integers first = counting_from(panel.queries.begin);
    update(tile, panel, keys, [=](Vector scores, int row, int lane) {
      return within(first + lane, band.queries_of(keys.begin + row)) ? scores : broadcast(-kInfinity);
    });
  }

  void hide_by_band(Matrix tile, const Strip& strip, Interval keys) const {
    const rules::BandMask band = mask_.band();
    const Integers first = counting_from(keys.begin);
    update(tile, strip, keys, [=](Vector scores, int row, int lane) {
      return within(first + lane, band.keys_of(strip.queries.begin + row)) ? scores : broadcast(-kInfinity);
    });
  }

  void hide_by_columns(Matrix tile, const Panel& panel, Interval keys) const {
    const rules::HiddenQueries* const columns = &mask_.column(keys.begin);
    const Integers first = counting_from(panel.queries.begin);
    update(tile, panel, keys, [=](Vector scores, int row, int lane) {
      const auto& hidden = columns[row].intervals;
      return within(first + lane, hidden[0]) | within(first + lane, hidden[1]) ? broadcast(-kInfinity)
                                                                               : scores;
    });
  }

  void hide_by_columns(Matrix tile, const Strip& strip, Interval keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int row = 0; row < strip.queries.size(); ++row) {
        if (mask_.column(key).hides(strip.queries.begin + row)) *tile.at(row, key - keys.begin) = -kInfinity;
      }
    }
  }

  template <class Queries>
  void hide_by_dense_mask(Matrix tile, const Queries& queries, Interval keys) {
    const Matrix visible = read(problem_.dense_mask, queries, keys);
    update(tile, queries, keys, [=](Vector scores, int row, int lane) {
      return load(visible.at(row, lane)) != 0 ? scores : broadcast(-kInfinity);
    });
  }

  const core::Problem& problem_;
  const rules::Sequence& sequence_;
  int head_;
  const HeadMask& mask_;
  ScoreScratch& scratch_;
  bool only_scaled_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
