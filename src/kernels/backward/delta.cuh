// delta = rowsum(dO * O), which the backward subtracts from every dP of a query.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/ptx/streaming.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal {

template <class Config>
concept DeltaConfig = requires {
  typename Config::Element;  // dO's dtype.
  typename Config::Out;      // O's dtype.
  int{Config::kValueSize};   // Their head size, rounded up.
  bool{Config::kDropout};    // The call has dropout.
};

/// Eight channels, loaded 16 bytes at a time.
template <class Element>
struct EightChannels {
  static constexpr int kVectors = sizeof(Element) / 2;

  Vector<u32, 4> vectors[kVectors];

  FOVEAL_DEVICE void load(const Element* source) {
    FOVEAL_UNROLL
    for (int i = 0; i < kVectors; ++i) vectors[i] = reinterpret_cast<const Vector<u32, 4>*>(source)[i];
  }

  FOVEAL_DEVICE float operator[](int i) const {
    return ptx::element_of<Element>(vectors[i * kVectors / 8], i % (8 / kVectors));
  }
};

/// Eight channels of the output, and their residuals, which are 0 unless loaded.
template <class Out>
struct EightOutputs {
  static constexpr int kRegisters = sizeof(Out) == 2 ? 6 : 8;

  EightChannels<Out> rounded;
  Vector<u32, 2> residuals;

  /// sum += dO . O, or with kWithoutGain, dO . (O / gain)
  template <bool kWithoutGain, class Element>
  FOVEAL_DEVICE void add_products(const EightChannels<Element>& grad_out, const rules::DropoutTerms& dropout,
                                  float& sum) const {
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      float out = restored<Out>(rounded[i], residuals.values[i / 4], i % 4);
      if constexpr (kWithoutGain) out = ResidualOf<Out>::without_gain(out, dropout);
      sum += out * grad_out[i];
    }
  }
};

/// factor * quad_sum(value), rounded once. Where dP and delta cancel, each rounding of delta is left over.
FOVEAL_DEVICE float scaled_quad_sum(float value, float factor) {
  const auto other = [&](int lane_bits) { return double{ptx::exchange(value, lane_bits)}; };
  return static_cast<float>(((value + other(1)) + (other(2) + other(3))) * factor);
}

/// The deltas of kRows queries, 8 apart from `query` on, which the lanes of a quad work out together. Their
/// loads in flight fill about kRegisters.
template <DeltaConfig Config, int kRegisters, int kRows>
FOVEAL_DEVICE void compute_deltas(float (&deltas)[kRows], const TermSources& sources,
                                  const rules::DropoutTerms& dropout, const rules::Sequence& sequence,
                                  int head, int query) {
  using Out = typename Config::Out;
  using Element = typename Config::Element;
  constexpr bool kWithoutGain = Config::kDropout && !kSame<Out, float>;
  constexpr int kQuadChannels = 4 * 8;
  constexpr int kRoundRegisters =
      kRows * (EightOutputs<Out>::kRegisters + sizeof(EightChannels<Element>) / 4);
  constexpr int kRounds =
      clamped(kRegisters / kRoundRegisters, 1, ceil_div(Config::kValueSize, kQuadChannels));

  const int own_channel = 8 * lane_in_quad();
  const Out* out_rows[kRows];
  const unsigned char* residual_rows[kRows];
  const Element* grad_rows[kRows];
  FOVEAL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    deltas[i] = 0;
    // The terms of padding ignore delta.
    const int row = sequence.queries.start + lesser(query + 8 * i, sequence.queries.length - 1);
    out_rows[i] = sources.out.row<Out>(sequence, head, row) + own_channel;
    residual_rows[i] = sources.residual.row<unsigned char>(sequence, head, row) + own_channel;
    grad_rows[i] = sources.grad_out.row<Element>(sequence, head, row) + own_channel;
  }

  FOVEAL_NO_UNROLL
  for (int first = 0; first < Config::kValueSize; first += kRounds * kQuadChannels) {
    EightOutputs<Out> out[kRows * kRounds] = {};
    EightChannels<Element> grad_out[kRows * kRounds] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < kRows * kRounds; ++i) {
      const int channel = first + i % kRounds * kQuadChannels;
      if (channel + own_channel >= sources.out.width) continue;
      out[i].rounded.load(out_rows[i / kRounds] + channel);
      if (sizeof(Out) == 2 && sources.residual.data != nullptr)
        out[i].residuals = *reinterpret_cast<const Vector<u32, 2>*>(residual_rows[i / kRounds] + channel);
      grad_out[i].load(grad_rows[i / kRounds] + channel);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kRows * kRounds; ++i)
      out[i].template add_products<kWithoutGain>(grad_out[i], dropout, deltas[i / kRounds]);
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kRows; ++i)
    deltas[i] = kWithoutGain ? scaled_quad_sum(deltas[i], dropout.gain()) : quad_sum(deltas[i]);
}

/// A warp starts bringing `count` rows of a tensor into L2.
template <class Element>
FOVEAL_DEVICE void prefetch_rows(const Rows& tensor, const rules::Sequence& sequence, int head,
                                 int first_query, int count) {
  const int end = lesser(first_query + count, sequence.queries.length);
  FOVEAL_NO_UNROLL
  for (int query = first_query + ptx::lane(); query < end; query += ptx::kWarpSize) {
    const Element* row = tensor.row<Element>(sequence, head, sequence.queries.start + query);
    FOVEAL_NO_UNROLL
    for (int channel = 0; channel < tensor.width; channel += ptx::kPrefetchedBytes / sizeof(Element))
      ptx::prefetch(row + channel);
  }
}

}  // namespace foveal
