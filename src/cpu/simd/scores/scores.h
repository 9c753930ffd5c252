// Turns a panel's or a strip's tile of dot products into scores. Each feature that a call uses is one short
// pass over the tile while it is in the first-level cache. Both passes go through here, so the backward sees
// the very scores that the forward did.
#pragma once

#include <type_traits>

#include "core/problem.h"
#include "cpu/functions/tile_functions.h"
#include "cpu/masks/head_mask.h"
#include "cpu/simd/scores/broadcast_tiles.h"
#include "cpu/simd/scores/score_math.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tensors/broadcast.h"
#include "cpu/tensors/head_rows.h"
#include "rules/score.h"
#include "rules/sequences.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct ScoreScratch {
  BroadcastTiles tensors;
  /// dS / d(scale * q.k), if a score term has one.
  PanelTile derivatives;
  TileFunctions functions;
};

class Scores {
 public:
  Scores(const core::Problem& problem, const rules::Sequence& sequence, int head, const HeadMask& mask,
         ScoreScratch& scratch, bool is_backward = false)
      : problem_(problem),
        sequence_(sequence),
        head_(head),
        mask_(mask),
        scratch_(scratch),
        is_backward_(is_backward) {}

  /// Afterwards the scores are `tile` times the result, and -inf where a key is hidden. If scaling is all
  /// there is to do, it is left to the caller, who has to go through the tile anyway.
  template <class Queries>
  [[nodiscard]] float make(Matrix tile, const Queries& queries, Interval keys, TileClasses classes) {
    if (has_only(problem_.features, kOnlyScaled) && classes.together() == rules::TileClass::whole)
      return problem_.score.scale;
    apply_terms(tile, queries, keys);
    for (const core::InputBroadcast& bias : problem_.bias) {
      if (bias.given) add_bias(bias, tile, queries, keys);
    }
    if (problem_.has(Features::score_function))
      scratch_.functions.modify(problem_, grid_of(queries, keys), {tile.data, tile.pitch}, is_backward_);
    if (classes.blocks != rules::TileClass::whole) hide_by_blocks(classes.blocks, tile, queries, keys);
    if (classes.band != rules::TileClass::whole) hide_by_band(tile, queries, keys);
    if (classes.columns != rules::TileClass::whole) hide_by_columns(tile, queries, keys);
    if (classes.dense != rules::TileClass::whole) hide_by_dense_mask(tile, queries, keys);
    if (classes.others != rules::TileClass::whole)
      hide_elements(problem_.features - rules::kClassifiedMasks, tile, queries, keys);
    return 1;
  }

  /// Takes the gradients of the scores last made back through the score function, if there is one.
  void chain_through_function(Matrix gradients, const Panel& panel, Interval keys, const CapturedSums& sums) {
    if (problem_.has(Features::score_function))
      scratch_.functions.differentiate(problem_, grid_of(panel, keys), {gradients.data, gradients.pitch},
                                       sums);
  }

  /// Then turns them into those of the dot products, but for the scale.
  void chain_to_dots(Matrix gradients, const Panel& panel, Interval keys) {
    if (!Rule::has_derivative(problem_.features)) return;
    const Matrix derivatives = scratch_.derivatives.matrix();
    update(gradients, panel, keys,
           [=](Vector gradient, int row, int lane) { return gradient * load(derivatives.at(row, lane)); });
  }

 private:
  using Rule = rules::Score<ScoreMath>;
  static constexpr Features kColumnKinds = Features::column_mask | Features::query_ranks;

  template <class Queries>
  [[gnu::flatten]] void apply_terms(Matrix tile, const Queries& queries, Interval keys) {
    const Rule rule(problem_.features, problem_.score, sequence_, head_);
    const bool keeps_derivative = is_backward_ && Rule::has_derivative(problem_.features);
    const Matrix derivatives = scratch_.derivatives.matrix();
    const Distances distances(sequence_);
    update(tile, queries, keys, [=](Vector dots, int row, int lane) {
      const auto at = distances.at(queries.queries_at(row, lane), Queries::keys_at(keys, row, lane));
      Lanes derivative(broadcast(1));
      const Vector scores = rule.apply(Lanes(dots), at, derivative).vector();
      if (keeps_derivative) store(derivatives.at(row, lane), derivative.vector());
      return scores;
    });
  }

  template <class Queries>
  Matrix read(const core::InputBroadcast& tensor, const Queries& queries, Interval keys) {
    const core::InputRows rows = as_rows(tensor);
    return scratch_.tensors.read(InputHead(rows, sequence_, {}, head_), queries, keys);
  }

  template <class Queries>
  void add_bias(const core::InputBroadcast& tensor, Matrix tile, const Queries& queries, Interval keys) {
    const Matrix bias = read(tensor, queries, keys);
    update(tile, queries, keys,
           [=](Vector scores, int row, int lane) { return scores + load(bias.at(row, lane)); });
  }

  template <class Queries>
  Grid grid_of(const Queries& queries, Interval keys) {
    return scratch_.functions.grid_of(sequence_.batch, head_, queries.queries, keys,
                                      std::is_same_v<Queries, Panel>);
  }

  /// A strip's tile may be hidden from its own head, and yet visited for another.
  template <class Queries>
  void hide_by_blocks(rules::TileClass kind, Matrix tile, const Queries& queries, Interval keys) {
    if (kind == rules::TileClass::hidden) {
      const Vector hidden = broadcast(-kInfinity);
      update(tile, queries, keys, [=](Vector /*scores*/, int /*row*/, int /*lane*/) { return hidden; });
    } else if (problem_.has(Features::mask_function)) {
      scratch_.functions.hide(problem_, grid_of(queries, keys), {tile.data, tile.pitch});
    }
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
    if (mask_.ranks_queries()) return hide_elements(kColumnKinds, tile, panel, keys);
    const rules::HiddenQueries* const columns = &mask_.column(keys.begin);
    const Integers first = counting_from(panel.queries.begin);
    update(tile, panel, keys, [=](Vector scores, int row, int lane) {
      const auto& hidden = columns[row].intervals;
      return within(first + lane, hidden[0]) | within(first + lane, hidden[1]) ? broadcast(-kInfinity)
                                                                               : scores;
    });
  }

  void hide_by_columns(Matrix tile, const Strip& strip, Interval keys) const {
    hide_elements(kColumnKinds, tile, strip, keys);
  }

  /// The test that serves every kind of mask.
  template <class Queries>
  void hide_elements(Features kinds, Matrix tile, const Queries& queries, Interval keys) const {
    const rules::Mask mask(problem_.mask, problem_.sequences.origin, sequence_, head_, problem_.query_heads);
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int query = queries.queries.begin; query < queries.queries.end; ++query) {
        if (mask.hides(kinds, query, key))
          *Queries::element(tile, query - queries.queries.begin, key - keys.begin) = -kInfinity;
      }
    }
  }

  template <class Queries>
  void hide_by_dense_mask(Matrix tile, const Queries& queries, Interval keys) {
    const Matrix visible = read(problem_.dense_mask(), queries, keys);
    update(tile, queries, keys, [=](Vector scores, int row, int lane) {
      return load(visible.at(row, lane)) != 0 ? scores : broadcast(-kInfinity);
    });
  }

  const core::Problem& problem_;
  const rules::Sequence& sequence_;
  int head_;
  const HeadMask& mask_;
  ScoreScratch& scratch_;
  bool is_backward_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
