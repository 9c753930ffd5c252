// The Config of each decode kernel; see scores/config.cuh. cuda/families/decode chooses the values.
#pragma once

#include "kernels/scores/config.cuh"

namespace foveal::decode {

/// The kernel that merges the splits has no more than this.
template <class Config>
concept SplitKvConfig = requires {
  typename Config::Result;      // O's dtype.
  typename Config::Position;    // Numbers the steps of the whole batch: int or i64.
  bool{Config::kPlainBatch};    // No window, and no index tensors but cu_seqlens_q and seqlens_k.
  bool{Config::kByOwnLength};   // A sequence is split by its own length alone; see SplitKv::own_parts.
  bool{Config::kLargestScore};  // It stores each row's largest score too.
  Features{Config::kMasks};     // The call's kMaskKinds but the band.
  int{Config::kValueSize};      // V's head size, rounded up.
  int{Config::kTileRows};       // The pairs of a query and a head that a block takes at a time.
  int{Config::kTileKeys};       // The keys of a step.
};

template <class Config>
concept DecodeConfig = SplitKvConfig<Config> && ScoreConfig<Config> && requires {
  typename Config::Cached;       // The dtype of K and V.
  int{Config::kHeadSize};        // The head size of Q and K, rounded up.
  int{Config::kWarps};           // In a block.
  int{Config::kStages};          // Buffers for K and V.
  int{Config::kSharedBytes};     // The shared memory that it is launched with.
  bool{Config::kTokenScales};    // An fp8 cache has scales for each token.
  bool{Config::kStagesColumns};  // A column mask comes with the keys; see staged_columns.cuh.
  int{Config::kPieceBytes};  // The aligned pieces that K and V are copied in, or 0 if they go by elements.
};

}  // namespace foveal::decode
