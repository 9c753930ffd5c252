// Score terms, biases, functions, masks and dropout for one row of a tile whose rows belong to different
// heads. There are few scores for each byte loaded, so every element is simply tested by itself.
#pragma once

#include "kernels/functions/captured_sums.cuh"
#include "kernels/scores/logits.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal {

/// What the backward keeps of how a logit was made.
struct LogitTrace {
  /// That of the score terms, by scale * q.k.
  float derivative = 1;
  /// The score before the score function.
  float unmodified = 0;
};

template <class Config>
class RowRules {
 public:
  /// Keys outside `keys` are hidden.
  FOVEAL_DEVICE RowRules(const Attention& attention, const rules::Sequence& sequence, RowPlace place,
                         Interval keys)
      : attention_(attention),
        sequence_(sequence),
        place_(place),
        logit_(attention, sequence, place.head),
        score_function_{attention.captures, sequence.batch, place.head},
        mask_function_{attention.captures, sequence.batch, place.head},
        k_scale_(Config::kQuantised ? cache_scale(attention.k_scale, attention, sequence, place.head) : 1) {
    if (place.query >= sequence.queries.length) return;
    const Interval seen = band_of<Config>(attention, sequence).keys_of(place.query);
    visible_ = {greater(seen.begin, keys.begin), lesser(seen.end, keys.end)};
    if constexpr (Config::kDropout)
      dropout_ = {attention.dropout, attention.sequences.origin, sequence, place.head};
  }

  /// -inf if the key is hidden by the band or by one of kMasks.
  template <Features kMasks>
  [[nodiscard]] FOVEAL_DEVICE float logit(float dot, int key) const {
    LogitTrace unused;
    return logit<kMasks>(dot, key, unused);
  }

  template <Features kMasks>
  [[nodiscard]] FOVEAL_DEVICE float logit(float dot, int key, LogitTrace& trace) const {
    if (!visible_.contains(key)) return -ptx::infinity();
    if constexpr (Config::kQuantised) dot = ptx::rounded_product(dot, k_scale_);
    const auto distance = static_cast<float>(place_.query - key + sequence_.diagonal);
    float logit = logit_.apply(dot, {place_.query, key, distance}, trace.derivative);
    add_bias<0, typename Config::FirstBias>(logit, key);
    add_bias<1, typename Config::SecondBias>(logit, key);
    trace.unmodified = logit;
    if constexpr (Config::ScoreFunction::kGiven) logit = modified(logit, key).value;
    const rules::Mask mask = mask_of(attention_, sequence_, place_.head);
    bool hidden = mask.hides(kMasks, place_.query, key);
    if constexpr (Config::MaskFunction::kGiven)
      hidden |= mask.asks_function(kMasks, place_.query, key) && !mask_function_.evaluate(pair_with(key));
    return hidden ? -ptx::infinity() : logit;
  }

  /// The ModifiedScore that the score function makes.
  [[nodiscard]] FOVEAL_DEVICE auto modified(float score, int key) const {
    return score_function_.evaluate(pair_with(key), score);
  }

  [[nodiscard]] FOVEAL_DEVICE bool keeps(int key) const {
    return !Config::kDropout || (visible_.contains(key) && dropout_.keeps(place_.query, key));
  }

  /// Zeroes the elements of P that are dropped from row `half` of a tile.
  template <int kKeys>
  FOVEAL_DEVICE void drop(Accumulator<kKeys>& p, int half, int first_key) const {
    u32 kept = 0;
    FOVEAL_UNROLL
    for (int slot = 0; slot < Accumulator<kKeys>::kSlots; ++slot) {
      const int key = first_key + column_of(slot);
      if (slot % 4 == 0) kept = dropout_.word(place_.query, key);
      if ((kept >> rules::Dropout::bit_of(place_.query, key) & 1) == 0) p(half, slot) = 0;
    }
  }

 private:
  template <class Element>
  [[nodiscard]] FOVEAL_DEVICE Element read(const BroadcastTensor& tensor, int key) const {
    return tensor.head<Element>(sequence_,
                                place_.head)[place_.query * tensor.strides.query + key * tensor.strides.key];
  }

  template <int kIndex, class Bias>
  FOVEAL_DEVICE void add_bias(float& logit, int key) const {
    if constexpr (Bias::kGiven)
      logit = logit_.template add_bias<kIndex>(
          logit, ptx::widen(read<typename Bias::Element>(attention_.bias[kIndex], key)));
  }

  [[nodiscard]] FOVEAL_DEVICE Pair pair_with(int key) const {
    return {place_.query, key, key - place_.query};
  }

  const Attention& attention_;
  const rules::Sequence& sequence_;
  RowPlace place_;
  Logit<Config> logit_;
  typename Config::ScoreFunction score_function_;
  typename Config::MaskFunction mask_function_;
  float k_scale_;
  Interval visible_{};
  rules::Dropout dropout_;
};

}  // namespace foveal
