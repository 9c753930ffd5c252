// The backward pass for heads of over 256 channels. Registers hold only one gradient of 64 rows, so each has
// a launch of its own. They differ in the side that a block owns, and in the weights:
//
//   dQ += dS K      dK += dS^T Q      dV += P^T dO      where P = exp(S - LSE) and dS = P * (dP - delta)
//
// Where a block owns keys, its scores are transposed. The sums stay in registers and have a fixed order.
// Under key_indices there is only the launch for dQ, which also scatters the other two (scatter.cuh).
#pragma once

#include "kernels/backward/probabilities.cuh"
#include "kernels/backward/row_sums.cuh"
#include "kernels/families/sm90/wide/backward_pipeline.cuh"
#include "kernels/families/sm90/wide/config.cuh"
#include "kernels/families/sm90/wide/scatter.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/tiles/carry.cuh"

namespace foveal::sm90::wide {

template <BackwardConfig Config>
struct Backward : BackwardPipeline<Config> {
  using Pipeline = BackwardPipeline<Config>;
  using Params = BackwardParams;
  using Element = typename Config::Element;
  using Pipeline::kStreamedRows;
  using typename Pipeline::Tiles, typename Pipeline::Barriers, typename Pipeline::Role;

  static constexpr int kConsumers = 2;
  static constexpr int kChannels = Config::kGradV ? Config::kValueSize : Config::kHeadSize;
  static constexpr int kLower = lower_channels(kChannels);

  /// What both warpgroups do with their own channels of the gradient.
  template <int kFirstChannel, int kWidth>
  struct Half : Role {
    using Role::params, Role::barriers, Role::owned, Role::handover, Role::of_scores, Role::of_values;
    using Sums = Accumulator<kWidth>;

    WarpCoords coords;

    FOVEAL_DEVICE Half(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers), coords(coords) {}

    /// step(sums, steps left) adds a tile to the gradient.
    template <class TakeStep>
    FOVEAL_DEVICE void run_item(const Work& work, TakeStep step) {
      constexpr bool kUsesOwned = kFirstChannel > 0 || Config::kNamesKeys;
      Sums sums{};
      Carry<kWidth> carry;
      if (kUsesOwned && work.steps > 0) take<true>(owned);
      FOVEAL_NO_UNROLL
      for (int left = work.steps - 1; left >= 0; --left) {
        step(sums, left);
        carry_over(carry, sums, Progress<kStreamedRows>{work.steps, left});
      }
      if (kUsesOwned && work.steps > 0) owned.release();
      store(work, sums);
    }

    /// sums += weights * the streamed tile, which it then releases.
    template <class Weights>
    FOVEAL_DEVICE void add_weighted(const Work& work, Sums& sums, Weights&& weights) {
      auto& ring = weighted_ring();
      add_weighted_async<Config>(sums, weights, take<Config::kGathers>(ring), kFirstChannel);
      mma_wait(sums);
      if constexpr (Config::kNamesKeys) {
        // The next keys arrive during the scatter.
        const KeyScatter<Config> scatter(params, work, barriers.notes[ring.index()], coords);
        ring.release();
        scatter.add(owned.stage(), scattered_.wait(), kFirstChannel > 0 ? 0 : 1);
        scattered_.release();
      } else {
        ring.release();
      }
    }

    FOVEAL_DEVICE void retire() const {}

   private:
    FOVEAL_DEVICE auto& weighted_ring() {
      if constexpr (Config::kGradV) {
        return of_values;
      } else {
        return of_scores;
      }
    }

    FOVEAL_DEVICE void store(const Work& work, Sums& sums) const {
      using Result = typename Config::Result;
      const Attention& attention = params.attention;
      sums.scale(Config::kGradV       ? dropout_gain<Config>(attention)
                 : Config::kNamesKeys ? params.scale_power
                                      : attention.score.scale);
      const rules::Sequence& sequence = work.sequence;
      const int row = work.first_row + coords.row();
      if (!Config::kNamesKeys && work.part.count > 1) {
        store_rows<float>(params.partial, {}, {0, kWarpgroupRows}, work.part.number, coords.row(), sums,
                          kFirstChannel);
      } else if constexpr (Config::kOwnsKeys) {
        store_rows<Result>(params.result, sequence, sequence.keys, work.head, row, sums, kFirstChannel);
      } else {
        QueryRows<Config::kPacksHeads>(sequence, work.head, row, attention.packed_heads)
            .template store<Result>(params.result.template from_channel<Result>(kFirstChannel), sums);
      }
    }

    /// The handover, as a warp that scatters sees it.
    Ring<typename Pipeline::Handover, 1> scattered_ = handover;
  };

  struct Consumer : Half<kLower, kChannels - kLower> {
    using Base = Half<kLower, kChannels - kLower>;
    using Base::Base, Base::params, Base::barriers, Base::coords, Base::owned, Base::handover,
        Base::of_scores, Base::of_values;
    using Scores = Accumulator<kStreamedRows>;
    using Rules = TileRules<Config, Config::kOwnsKeys>;

    FOVEAL_DEVICE void compute(const Work& work) {
      const int row = work.first_row + coords.row();
      const auto row_terms = read_row_terms(work, row);
      auto held = read_held(work);
      RowSums<Config> row_sums;
      this->run_item(work, [&](auto& sums, int left) {
        take<Config::kGathers>(of_scores);
        const Step step = barriers.steps[of_scores.index()];
        if (!Config::kOwnsKeys && !Config::kGathers && left == 0) clear_unused(work, step);
        Rules rules(params.attention, work.sequence, step.head, row);
        const auto& terms = terms_of_step(row_terms);

        Scores p;
        Scores grad_p;
        mma_async(p, rows_of(owned.stage().of_scores), rows_of(of_scores.stage()));  // S = Q K^T
        if constexpr (!Config::kGradV) start_grad_p(grad_p, held);                   // dP = dO V^T
        if constexpr (Config::kNamesKeys) {
          rules.show_only(barriers.notes[of_scores.index()].slots());
        } else {
          rules.prepare(step);
        }
        mma_wait<(Config::kGradV ? 0 : 1)>(p);
        rules.make_logits(p);
        make_probabilities(&p, logit_unit<Config>(params.attention), terms);  // P = exp(S - LSE)

        if constexpr (Config::kGradV) {
          of_scores.release();
          rules.drop(p);
        } else {
          mma_wait(grad_p);
          if constexpr (Pipeline::kStreamsValues) of_values.release();
          rules.differentiate_softmax(grad_p, p, terms);  // dS = P * (dP - delta), in place
          row_sums.differentiate_function(rules, grad_p, p, params.workspace.captured_sums);
          if constexpr (Config::kOwnsKeys) rules.add_bias_gradients(grad_p, params.workspace.bias_sums);
          rules.differentiate_score(grad_p);
        }
        auto weights = hand_over(Config::kGradV ? p : grad_p, p);
        this->add_weighted(work, sums, weights);
      });
      row_sums.store(params.attention, params.workspace, params.grad_lse, work, coords.row());
    }

   private:
    using Held = Operand<Element, kHeldChannels>;

    FOVEAL_DEVICE auto read_row_terms(const Work& work, int row) const {
      RowTerms<Config::kTermsQueries> terms;
      FOVEAL_UNROLL
      for (int half = 0; half < 2 && !Config::kOwnsKeys; ++half) {
        const RowPlace place = RowPlace::packed(row + 8 * half, work.head, params.attention.packed_heads);
        terms.read(half, params.attention, params.workspace, work.sequence, place.head, place.query);
      }
      return terms;
    }

    FOVEAL_DEVICE auto terms_of_step(const RowTerms<Config::kTermsQueries>& row_terms) const {
      if constexpr (Config::kOwnsKeys) {
        return ColumnTerms(barriers.notes[of_scores.index()]);
      } else {
        return row_terms;
      }
    }

    FOVEAL_DEVICE Held read_held(const Work& work) const {
      Held held{};
      FOVEAL_UNROLL
      for (int half = 0; half < 2 && Config::kHoldsValues; ++half) {
        const Element* row = this->owned_row(this->owned_values(), work, coords.row() + 8 * half);
        FOVEAL_UNROLL
        for (int group = 0; group < kHeldChannels / 8; ++group) {
          const int channel = Pipeline::kOwnedValueColumns + column_of(2 * group);
          if (row != nullptr && channel < this->owned_values().width)
            held.blocks[group / 2][group % 2 * 2 + half] = ptx::read_word<4>(row + channel);
        }
      }
      return held;
    }

    /// Tiles come last to first, so only the last step can begin with keys that are not in use.
    FOVEAL_DEVICE void clear_unused(const Work& work, Step step) {
      if constexpr (Pipeline::kStreamsValues) {
        if (work.keys_in_use.begin > 0)
          clear_unused_keys(work, step.first_row, of_scores.stage(), of_values.wait());
      } else {
        clear_unused_keys(work, step.first_row, of_scores.stage());
      }
    }

    FOVEAL_DEVICE void start_grad_p(Scores& grad_p, Held& held) {
      constexpr int kColumns = Pipeline::kOwnedValueColumns;
      const auto& own = [&]() -> const auto& {
        if constexpr (Pipeline::kOwnsValues) {
          return owned.stage().of_values;
        } else {
          return owned.stage().of_scores;
        }
      }();
      const auto& streamed = [&]() -> const auto& {
        if constexpr (Pipeline::kStreamsValues) {
          return of_values.wait();
        } else {
          return of_scores.stage();
        }
      }();
      auto left = rows_of(own.template columns<kColumns>(0));
      auto right = rows_of(streamed.template columns<kColumns>(0));
      if constexpr (!Pipeline::kOwnsValues) left = afresh(left);
      if constexpr (!Pipeline::kStreamsValues) right = afresh(right);
      if constexpr (Config::kHoldsValues) {
        mma_async(grad_p, left, right, held, rows_of(streamed.template columns<kHeldChannels>(kColumns)));
      } else {
        mma_async(grad_p, left, right);
      }
    }

    /// Returns the weights as the left factor of a product.
    FOVEAL_DEVICE auto hand_over(Scores& weights, Scores& p) {
      auto& stage = handover.claim();
      if constexpr (Config::kNamesKeys) {
        weights.scale(params.scale_mantissa), p.scale(ptx::reciprocal(params.scale_power));
        stage.p.write_rows(coords.warp_row(), to_operand<Element>(p));
      }
      const auto operand = to_operand<Element>(weights);
      stage.weights.write_rows(coords.warp_row(), operand);
      ptx::fence_async_proxy();
      handover.publish();
      return operand;
    }
  };

  struct Follower : Half<0, kLower> {
    using Base = Half<0, kLower>;
    using Base::Base, Base::handover;

    FOVEAL_DEVICE void compute(const Work& work) {
      this->run_item(work, [&](auto& sums, int /*left*/) {
        this->add_weighted(work, sums, rows_of(handover.wait().weights));
        // The scatter releases it for both warpgroups.
        Config::kNamesKeys ? handover.pass() : handover.release();
      });
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, Backward>(params); }
};

}  // namespace foveal::sm90::wide
