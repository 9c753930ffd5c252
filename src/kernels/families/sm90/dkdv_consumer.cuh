// What the consumers of the dK/dV kernel share: the loop over an item's steps, its epilogue, and the stages
// of a step. backward_dkdv.cuh puts the stages in order.
#pragma once

#include "kernels/backward/epilogue.cuh"
#include "kernels/families/sm90/dkdv_pipeline.cuh"
#include "kernels/families/sm90/early_terms.cuh"
#include "kernels/families/sm90/held_rows.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/tiles/carry.cuh"

namespace foveal::sm90 {

template <class Config>
struct KeyGradientSums {
  Accumulator<Config::kHeadSize> k;
  Accumulator<Config::kValueSize> v;
};

template <class Config>
struct DkDvConsumer : DkDvPipeline<Config>::Role {
  using Pipeline = DkDvPipeline<Config>;
  using Role = typename Pipeline::Role;
  using Role::params, Role::tiles, Role::barriers, Role::k, Role::q, Role::grad_out, Role::bias;
  using Scores = Accumulator<Config::kTileQueries>;

  /// What goes with a step's queries.
  struct StepTerms {
    Step step;
    EarlyTerms<Config::kTileQueries, Config::kEarlyTerms> queries;
    TileRules<Config, true> rules;

    FOVEAL_DEVICE StepTerms(const DkDvConsumer& consumer, const Work& work)
        : step(consumer.barriers.steps[consumer.q.index()]),
          queries(consumer.barriers.terms[consumer.q.index()]),
          rules(consumer.params.attention, work.sequence, step.head, work.first_row + consumer.coords.row()) {
    }
  };

  WarpCoords coords;
  HeldRows<typename Config::Element, Config::kHeldChannels> held_v;

  FOVEAL_DEVICE DkDvConsumer(const DkDvParams& params, typename Pipeline::Tiles& tiles,
                             typename Pipeline::Barriers& barriers, WarpCoords coords)
      : Role(params, tiles, barriers), coords(coords) {}

  /// Calls step(sums) for each of the item's steps and then end(), which releases K and V. Stores dK if
  /// kGradK, and dV if kGradV.
  template <bool kGradK, bool kGradV, class TakeStep, class End>
  FOVEAL_DEVICE void run_item(const Work& work, TakeStep step, End end) {
    KeyGradientSums<Config> sums{};
    if (work.steps > 0) {
      clear_unused_keys(work, work.first_row, k.wait(), tiles.v[k.index()]);
      held_v.read(tiles.v[k.index()], coords);
      grad_out.keep_pace_with(q);
      Carry<Config::kHeadSize> carry_k;
      Carry<Config::kValueSize> carry_v;
      FOVEAL_NO_UNROLL
      for (int left = work.steps - 1; left >= 0; --left) {
        step(sums);
        const Progress<Config::kTileQueries> progress{work.steps, left};
        if (!progress.may_end_chunk()) continue;
        if constexpr (kGradK) carry_over(carry_k, sums.k, progress);
        if constexpr (kGradV) carry_over(carry_v, sums.v, progress);
      }
      end();
    }
    // Epilogue: dK *= scale, dV /= 1 - dropout_p
    sums.k.scale(params.attention.score.scale);
    sums.v.scale(dropout_gain<Config>(params.attention));
    store_key_gradients<Config, kGradK, kGradV>(params.key_gradients, work, coords.row(), sums.k, sums.v);
    if constexpr (kGradK) report_crosstalk<Config>(params.schedule, work, sums.k);
    if constexpr (kGradV) report_crosstalk<Config>(params.schedule, work, sums.v);
  }

  /// Starts S^T = K Q^T. With kEarlyTerms the LSEs are read before it starts, and otherwise after; see
  /// early_terms.cuh.
  FOVEAL_DEVICE StepTerms start_scores(Scores& scores, const Work& work) {
    const auto queries = rows_of(q.wait());
    const auto start = [&] { mma_async(scores, rows_of(k.stage(), coords.group_row()), queries); };
    if constexpr (!Config::kEarlyTerms) start();
    StepTerms terms(*this, work);
    if constexpr (Config::kEarlyTerms) start();
    return terms;
  }

  /// Starts dP^T = V dO^T.
  FOVEAL_DEVICE void start_grad_p(Scores& grad_p) {
    grad_out.wait();
    held_v.multiply(grad_p, rows_of(tiles.v[k.index()], coords.group_row()), rows_of(grad_out.stage()));
  }

  /// P^T = exp(S^T - LSE), in place, after the score terms, biases and masks.
  FOVEAL_DEVICE void recompute_p(Scores& scores, StepTerms& terms) {
    terms.rules.make_logits(scores, bias.reader(coords));
    bias.release();
    make_probabilities(&scores, logit_unit<Config>(params.attention), terms.queries);
  }

  /// Waits for dP^T, but not before P^T is there.
  FOVEAL_DEVICE void wait_grad_p(Scores& grad_p, Scores& p) {
    fence_operand(p);
    // ptxas would move the wait ahead of the exponentials, but it moves nothing across a barrier's loop.
    if constexpr (Config::kOverlapsExponentials) grad_out.wait();
    mma_wait(grad_p);
  }

  /// dS^T = P^T * (dP^T - delta), as the left factor of a product. Biases and captured tensors get theirs
  /// from it.
  FOVEAL_DEVICE auto grad_scores(Scores& grad_p, const Scores& p, const StepTerms& terms) const {
    terms.rules.differentiate_softmax(grad_p, p, terms.queries);
    terms.rules.differentiate_function(grad_p, params.workspace.captured_sums);
    terms.rules.add_bias_gradients(grad_p, params.workspace.bias_sums);
    terms.rules.differentiate_score(grad_p);
    return to_operand<typename Config::Element>(grad_p);
  }

  template <class GradScores>
  FOVEAL_DEVICE void store_for_grad_q(const GradScores& grad_s, const StepTerms& terms) const {
    if constexpr (Config::kStoresGradScores) {
      if (params.stored.panels != nullptr) stored::write(params.stored, terms.step.record, coords, grad_s);
    }
  }

  /// P^T after dropout, as the left factor of a product.
  FOVEAL_DEVICE static auto dropped(Scores& p, const StepTerms& terms) {
    terms.rules.drop(p);
    return to_operand<typename Config::Element>(p);
  }
};

}  // namespace foveal::sm90
