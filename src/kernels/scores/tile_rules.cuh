// Everything that happens to one tile of scores between the matrix products: score terms, biases, the
// score function, masks and dropout. Kernels call these few functions; Config decides what is in them.
#pragma once

#include "kernels/scores/bias.cuh"
#include "kernels/scores/dropout.cuh"
#include "kernels/scores/logits.cuh"
#include "kernels/scores/mask.cuh"
#include "kernels/scores/packed_mask.cuh"
#include "kernels/scores/score_function.cuh"

namespace foveal {

template <class Config>
FOVEAL_DEVICE float dropout_gain(const Attention& attention) {
  return Config::kDropout ? attention.dropout_gain : 1;
}

template <TileRulesConfig Config, bool kTransposed,
          int kColumns = kTransposed ? Config::kTileQueries : Config::kTileKeys>
class TileRules {
 public:
  using Tile = Accumulator<kColumns>;
  static_assert(!Config::kPacksHeads ||
                (has_only(Config::kTerms | Config::kMasks, kPackable) && !Config::kDropout &&
                 !Config::FirstBias::kGiven && !Config::SecondBias::kGiven));

  /// For one head, and this thread's rows `row` and `row + 8`. Reads global memory, so make it early.
  FOVEAL_DEVICE TileRules(const Attention& attention, const rules::Sequence& sequence, int head, int row)
      : attention_(attention),
        sequence_(sequence),
        head_(head),
        place_{row, 0},
        logit_(attention, sequence, head),
        first_bias_(attention.bias[0], sequence, head),
        second_bias_(attention.bias[1], sequence, head),
        function_(attention, sequence, head, row),
        k_scale_(Config::kQuantised ? cache_scale(attention.k_scale, attention, sequence, head) : 1),
        distance_at_zero_(place_.query(0, 0) - place_.key(0, 0) + sequence.diagonal),
        packed_mask_({attention.mask_tables, sequence, head, static_cast<u32>(row)}) {
    if constexpr (Config::kDropout)
      dropout_ = {attention.dropout, attention.sequences.origin, sequence, head};
  }

  /// Moves to a step's tile and does the work that needs no scores, so call it while their product runs. All
  /// lanes take part.
  FOVEAL_DEVICE void prepare(Step step) {
    place_.column = step.first_row;
    first_bias_.prepare(place_);
    second_bias_.prepare(place_);
    partial_ = step.tests != 0 || flips_sign();
    visible_ = {};
    if (partial_) {
      visible_ =
          TileMask<Config>(attention_, sequence_).template visible<kColumns>(head_, place_, step.tests);
      if (Config::kPackedMask && (step.tests & kElementTest) != 0) visible_ &= packed_mask_.at(place_.column);
    }
    // After the mask's branch, or ptxas would spread this among the instructions of the product before.
    if constexpr (Config::kDropout) kept_.draw(dropout_, place_);
  }

  /// In place of `prepare`, for keys that have no positions. Bit `slot` tells whether that column has a key.
  FOVEAL_DEVICE void show_only(u32 slots) {
    visible_ = {{slots, slots}};
    partial_ = ptx::any_lane(slots != ptx::low_bits(Tile::kSlots)) || flips_sign();
  }

  /// Whether a thread may see no pair in one of its rows of the latest step's tile. Only under a dense mask,
  /// whose tiles may all be partial, is it worth finding out. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE bool may_hide_rows() const {
    if constexpr (Config::kPackedMask) return ptx::any_lane(visible_.rows[0] == 0 || visible_.rows[1] == 0);
    return partial_;
  }

  /// Whether `make_logits` hides any pair of the latest step, or flips their sign.
  [[nodiscard]] FOVEAL_DEVICE bool is_partial() const { return partial_; }

  /// Where the latest step's tile begins.
  [[nodiscard]] FOVEAL_DEVICE int first_column() const { return place_.column; }

  /// Turns dot products into logits in place, with -inf for hidden pairs. `staged_bias()` gives this thread's
  /// part of the bias that the kernel stages itself, if there is one.
  template <class StagedBias>
  FOVEAL_DEVICE void make_logits(Tile& tile, StagedBias staged_bias) {
    apply_score_terms(tile);
    add_bias<0, typename Config::FirstBias>(tile, first_bias_, staged_bias);
    add_bias<1, typename Config::SecondBias>(tile, second_bias_, staged_bias);
    function_.apply(tile, place_.column);
    if (!partial_) return;
    if (flips_sign()) tile.scale(-1);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int slot = 0; slot < Tile::kSlots; ++slot) {
        if ((visible_.rows[half] & (1U << slot)) == 0) tile(half, slot) = -ptx::infinity();
      }
    }
    if constexpr (Config::kPackedMask) packed_mask_.move_past(place_.column);
  }

  FOVEAL_DEVICE void make_logits(Tile& tile) { make_logits(tile, nullptr); }

  FOVEAL_DEVICE void drop(Tile& tile) const {
    if constexpr (Config::kDropout) kept_.drop(tile);
  }

  /// dS = P * (dP - delta), in place of dP. Dropout applies to dP as it did to P.
  template <class Terms>
  FOVEAL_DEVICE void differentiate_softmax(Tile& gradient, const Tile& probabilities,
                                           const Terms& terms) const {
    drop(gradient);
    gradient.for_each([&](float& value, int half, int slot) {
      value =
          probabilities(half, slot) * (value * dropout_gain<Config>(attention_) - terms.delta(half, slot));
    });
  }

  /// Takes dS back through the score function, whose tensors get their gradients. All lanes take part.
  FOVEAL_DEVICE void differentiate_function(Tile& gradient, const CapturedSums& sums) const {
    function_.differentiate(gradient, place_.column, sums);
  }

  /// dBias += dS
  FOVEAL_DEVICE void add_bias_gradients(const Tile& gradient, const BiasSums (&sums)[2]) const {
    using First = typename Config::FirstBias;
    using Second = typename Config::SecondBias;
    if constexpr (First::kSummed) add_bias_gradient<First>(gradient, sums[0], sequence_, head_, place_);
    if constexpr (Second::kSummed) add_bias_gradient<Second>(gradient, sums[1], sequence_, head_, place_);
  }

  /// dS *= the derivative of the score terms, which leaves the gradient of scale * Q K^T.
  FOVEAL_DEVICE void differentiate_score(Tile& gradient) const {
    if constexpr (Logit<Config>::kHasDerivative) {
      gradient.for_each([&](float& value, int half, int slot) { value *= derivatives_(half, slot); });
    }
  }

 private:
  /// A negative k_scale is rare, so it shares the branch of partial tiles.
  [[nodiscard]] FOVEAL_DEVICE bool flips_sign() const { return kFoldsKeyScale<Config> && k_scale_ < 0; }

  /// The softcap's derivative lies in [0, 1], so fp16 holds it as well as 16-bit inputs need, in half the
  /// registers. Any other term's may not.
  FOVEAL_DEVICE static auto keep(const Tile& derivatives) {
    if constexpr (kSame<typename Config::Element, float> ||
                  !has_only(Config::kTerms, kAdditiveTerms | Features::softcap)) {
      return derivatives;
    } else {
      return to_operand<f16>(derivatives);
    }
  }

  FOVEAL_DEVICE void apply_score_terms(Tile& tile) {
    const auto first_distance =
        static_cast<float>(distance_at_zero_ + (kTransposed ? place_.column : -place_.column));
    Tile derivatives;
    tile.for_each([&](float& dot, int half, int slot) {
      const float distance = first_distance + static_cast<float>(place_.distance_from_first(half, slot));
      derivatives(half, slot) = 1;
      if constexpr (Config::kQuantised && !kFoldsKeyScale<Config>) dot = ptx::rounded_product(dot, k_scale_);
      dot = logit_.apply(dot, {place_.query(half, slot), place_.key(half, slot), distance},
                         derivatives(half, slot));
    });
    if constexpr (Logit<Config>::kHasDerivative) derivatives_ = keep(derivatives);
  }

  template <int kIndex, class Bias, class InPlace, class StagedBias>
  FOVEAL_DEVICE void add_bias(Tile& tile, InPlace& in_place, StagedBias staged_bias) {
    const auto add = [&](const auto& values) {
      tile.for_each([&](float& score, int half, int slot) {
        score = logit_.template add_bias<kIndex>(score, values(half, slot));
      });
    };
    if constexpr (Bias::kStaged) {
      add(staged_bias());
    } else if constexpr (Bias::kGiven) {
      add(in_place.read(place_));
      in_place.move_past(place_);
    }
  }

  const Attention& attention_;
  const rules::Sequence& sequence_;
  int head_;
  TilePlace<kTransposed> place_;
  Logit<Config> logit_;
  BiasInPlace<typename Config::FirstBias, kColumns, kTransposed> first_bias_;
  BiasInPlace<typename Config::SecondBias, kColumns, kTransposed> second_bias_;
  ScoreFunction<Config, kTransposed, kColumns> function_;
  float k_scale_;
  /// ALiBi's distance for element (0, 0) of the tile at column 0.
  i64 distance_at_zero_;
  ReadAhead<PackedMask<Config, kColumns, kTransposed>, kColumns> packed_mask_;
  rules::Dropout dropout_;
  bool partial_ = false;
  VisibleSlots visible_;
  KeptSlots<kColumns, kTransposed> kept_;
  decltype(keep({})) derivatives_;
};

}  // namespace foveal
