// How a warp uses Evoformer's packed biases.
#pragma once

#include "kernels/scores/logits.cuh"
#include "kernels/scores/packed_biases.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal::evoformer {

/// This thread's elements of the kColumns columns that begin with `squares`.
template <int kColumns, class Element>
FOVEAL_DEVICE Accumulator<kColumns> read_squares(const PairSquare<Element>* squares) {
  constexpr int kInPiece = PairSquare<Element>::kInPiece;
  Accumulator<kColumns> bias;
  FOVEAL_UNROLL
  for (int first = 0; first < kColumns / 2; first += kInPiece) {
    const void* piece = squares[first / 8].pieces[first % 8 / kInPiece][ptx::lane()];
    const auto words = *static_cast<const FourWords*>(piece);
    FOVEAL_UNROLL
    for (int i = 0; i < kInPiece; ++i) bias.values[first + i] = ptx::element_of<Element>(words, i);
  }
  return bias;
}

/// Three bf16 numbers that add up to a float.
struct ThreeTerms {
  float values[3];
};

FOVEAL_DEVICE ThreeTerms split_in_three(float number) {
  ThreeTerms terms;
  FOVEAL_UNROLL
  for (float& term : terms.values) term = ptx::widen(ptx::narrow<bf16>(number)), number -= term;
  return terms;
}

FOVEAL_DEVICE AddendRow key_addend(float number, bool exists) {
  constexpr u32 kLowest = 0xff7f;
  const auto [a, b, c] = split_in_three(number).values;
  return {{ptx::pack<bf16>(a, b), ptx::pack<bf16>(c, 1), ptx::pack<bf16>(1, 1), exists ? 0 : kLowest}};
}

/// A product sums over 16 columns, so it reads these 8 twice. A query's row is halved to make up for that.
FOVEAL_DEVICE AddendRow query_addend(float number, bool adds_key) {
  const float one = adds_key ? 0.5F : 0;
  const auto [a, b, c] = split_in_three(0.5F * number).values;
  return {{ptx::pack<bf16>(one, one), ptx::pack<bf16>(one, a), ptx::pack<bf16>(b, c), 0}};
}

/// A strip's LargeRows, over every `stride`-th step from `first_step` on.
FOVEAL_DEVICE u32 large_rows(const HopperTables& tables, const PackedPairs& pairs,
                             const rules::Sequence& sequence, int head, int strip, int first_step,
                             int stride) {
  u32 rows = 0;
  FOVEAL_NO_UNROLL
  for (int step = first_step; step < pairs.steps; step += stride)
    rows |= tables.large_rows[pairs.strip_number(pairs.planes.index(sequence, head), step, strip)].all();
  return rows;
}

/// Turns dot products into logits. key_bias(half, slot) gives that element's. The biases are added in the
/// caller's order, since -1e9 swallows whatever comes before it.
template <class Config, bool kHasPairBias = true, int kColumns, class KeyBiasAt>
FOVEAL_DEVICE void make_logits(Accumulator<kColumns>& dots, const Attention& attention,
                               const Accumulator<kColumns>& pair_bias, KeyBiasAt key_bias) {
  const rules::Score<ScoreMath<typename Config::Element>> score(Features::none, attention.score, {}, 0);
  dots.for_each([&](float& value, int half, int slot) {
    if constexpr (!kHasPairBias) {
      value = score.scale_and_add(value, key_bias(half, slot));
    } else if constexpr (Config::kKeyBiasFirst) {
      value = ptx::rounded_sum(score.scale_and_add(value, key_bias(half, slot)), pair_bias(half, slot));
    } else {
      value = ptx::rounded_sum(score.scale_and_add(value, pair_bias(half, slot)), key_bias(half, slot));
    }
  });
}

/// Stores the key bias's gradient at `key` and `key + 8` of [sequences, heads, keys], from each thread's part
/// of the two sums.
FOVEAL_DEVICE void store_key_sums(float* sums, const Attention& attention, const rules::Sequence& sequence,
                                  int head, int key, const float (&parts)[2]) {
  sums += (i64{sequence.batch} * attention.query_heads + head) * sequence.keys.length;
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float sum = quad_sum(parts[half]);
    if (lane_in_quad() == 0 && key + 8 * half < sequence.keys.length) sums[key + 8 * half] = sum;
  }
}

}  // namespace foveal::evoformer
