// The Config of each kernel for wide heads; see scores/config.cuh. cuda/families/sm90/wide chooses the
// values.
#pragma once

#include "kernels/families/sm90/config.cuh"

namespace foveal::sm90::wide {

template <class Config>
concept WideConfig = SharedConfig<Config> && requires {
  typename Config::Cached;       // The dtype of K and V.
  bool{Config::kGathers};        // It finds each key by itself; see tiles/gather.cuh.
  int{Config::kPieceBytes};      // The size of the aligned pieces that it then copies.
  bool{Config::kValuesAreKeys};  // V is K's leading channels, and has no tile of its own.
  int{Config::kScoreStages};     // Buffers for the streamed factor of the scores: K or Q.
  int{Config::kValueStages};     // Buffers for the other streamed tile: V or dO.
};

template <class Config>
concept ForwardConfig = WideConfig<Config> && ForwardKernelConfig<Config> && requires {
  int{Config::kNarrowChannels};   // The leading channels of K that are fp8; see narrow_loader.cuh.
  int{Config::kScaledRun};        // Those that share a scale for each token, or 0 if there is none.
  bool{Config::kExponentScales};  // Such a scale is a power of two, in one byte.
};

template <class Config>
concept BackwardConfig = WideConfig<Config> && DqKernelConfig<Config> && requires {
  bool{Config::kGradV};        // It computes dV. Otherwise dK or dQ, whichever it owns.
  bool{Config::kHoldsValues};  // The last kHeldChannels of the owned dO or V are in registers.
  bool{Config::kSumsGradV};    // Under key_indices, it adds dV to the sums of dK.
};

}  // namespace foveal::sm90::wide
