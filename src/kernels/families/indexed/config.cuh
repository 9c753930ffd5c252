// The Config of each kernel for key_indices; see scores/config.cuh. cuda/families/indexed chooses the values.
#pragma once

#include "kernels/scores/config.cuh"

namespace foveal::indexed {

template <class Config>
concept SharedConfig = ScoreConfig<Config> && requires {
  typename Config::Cached;      // The dtype of K and V.
  typename Config::Result;      // The dtype of O or dQ.
  Features{Config::kMasks};     // The call's kMaskKinds but the band.
  int{Config::kHeadSize};       // Of Q and K, rounded up to 16. Loads fill the difference with zeros.
  int{Config::kValueSize};      // The same for V.
  int{Config::kTileHeads};      // The heads of one query that a block takes, in strips of 16.
  int{Config::kTileKeys};       // The entries of the query's list in a step.
  int{Config::kSlices};         // The warps on each strip. Each holds a slice of the channels of O or dQ.
  int{Config::kSliceChannels};  // The width of a slice.
  int{Config::kKeyColumns};     // The width of K's tile, which covers any slices that are read from it.
  int{Config::kValueColumns};   // The same for V, or 0 if V is K's leading channels.
  int{Config::kStages};         // Buffers for K and V: 1 or 2.
  int{Config::kSharedBytes};    // The shared memory that it is launched with.
  int{Config::kPieceBytes};     // The aligned pieces that K and V are copied in, or 0 if they go by elements.
  bool{Config::kTokenBlocks};   // The query's list names blocks of keys.
  bool{Config::kTokenScales};   // K or V has a scale for each token.
  int{Config::kNarrowChannels};   // Of mixed keys; otherwise 0.
  int{Config::kScaledRun};        // The narrow channels that share a scale.
  bool{Config::kExponentScales};  // Those scales are bytes that stand for powers of two.
  bool{Config::kTf32};            // An fp32 product is one TF32 product instead of three.
  int{Config::kStrips};           // 1, for tiles/products.cuh.
  bool{Config::kOwnsKeys};        // False, for the same.
};

template <class Config>
concept ForwardConfig = SharedConfig<Config> && requires {
  bool{Config::kLargestScore};  // It stores each row's largest score too.
};

template <class Config>
concept BackwardConfig = SharedConfig<Config> && requires {
  bool{Config::kCorrectsDelta};  // It passes over the keys twice; see rules/delta_error.h.
};

}  // namespace foveal::indexed
