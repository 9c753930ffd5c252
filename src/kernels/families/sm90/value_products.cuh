// Two ways to do O += P V for a tile of keys. Each has the stages `lead`, `start` and `finish`, and the
// forward does other work between them. Until the end, P and the tile of V must stay as they are.
#pragma once

#include "kernels/families/sm90/mma.cuh"
#include "kernels/softmax/fp8_softmax.cuh"

namespace foveal::sm90 {

/// In 16 bits, the tensor cores add to O itself.
template <class Config>
struct WholeValues {
  using Out = Accumulator<Config::kValueSize>;
  static constexpr bool kLeads = false;

  template <int kProductsSinceLead = 0, class Softmax, class P, class Tile>
  FOVEAL_DEVICE static void start(Softmax& /*softmax*/, Out& out, P& p, const Tile& v) {
    // A helping warpgroup leaves each thread only 128 registers at the launch.
    if constexpr ((Config::kQuantised || Config::kGathers) && Config::kValueSize > 192) {
      mma_accumulate_halves_async(out, p, columns_of(v));
    } else {
      mma_accumulate_async(out, p, columns_of(v));
    }
  }

  template <class Softmax>
  FOVEAL_DEVICE static void finish(Softmax& /*softmax*/, Out& out) {
    mma_wait(out);
  }
};

/// In fp8, a tile's P (V, 1) is a fresh result, which the softmax adds to O. There are no registers for all
/// of it, so it comes in parts, from the top channel down.
template <class Config>
class ValuesInParts {
  using Out = Accumulator<Config::kValueSize>;
  using Softmax = Fp8Softmax<Config::kLargestScore>;
  using P = Operand<e4m3, Config::kTileKeys>;

  static constexpr int kChannels = Config::kValueSize + kChannelsOfOnes;
  static constexpr int kParts = ceil_div(kChannels, 88);
  /// All have one width and one variable, or ptxas would serialise the products. So the last two may overlap.
  static constexpr int kWidth = round_up(ceil_div(kChannels, kParts), 8);

 public:
  /// Whether `lead` must be called.
  static constexpr bool kLeads = kParts > 1;

  template <class Tile>
  FOVEAL_DEVICE void lead(P& p, const Tile& v) {
    multiply(p, v, 0);
  }

  /// Leaves the last part running.
  template <int kProductsSinceLead = 0, int kPart = 0, class Tile>
  FOVEAL_DEVICE void start(Softmax& softmax, Out& out, P& p, const Tile& v) {
    if constexpr (!kLeads) {
      lead(p, v);
    } else if constexpr (kPart + 1 < kParts) {
      add<kPart, kProductsSinceLead>(softmax, out);
      fence_operand(out);
      multiply(p, v, kPart + 1);
      start<0, kPart + 1>(softmax, out, p, v);
    }
  }

  FOVEAL_DEVICE void finish(Softmax& softmax, Out& out) { add<kParts - 1, 0>(softmax, out); }

 private:
  static constexpr int end_channel(int part) { return kChannels - part * kWidth; }
  static constexpr int first_channel(int part) { return greater(end_channel(part + 1), 0); }

  template <class Tile>
  FOVEAL_DEVICE void multiply(P& p, const Tile& v, int part) {
    fence_operand(p);
    mma_async(part_, p, rows_of(v, first_channel(part)));
  }

  template <int kPart, int kLaterProducts>
  FOVEAL_DEVICE void add(Softmax& softmax, Out& out) {
    mma_wait<kLaterProducts>(part_);
    softmax.template add<first_channel(kPart), end_channel(kPart)>(out, part_);
  }

  Accumulator<kWidth> part_;
};

}  // namespace foveal::sm90
