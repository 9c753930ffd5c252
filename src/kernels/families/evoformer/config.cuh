// The Config of the Evoformer kernels; see scores/config.cuh. cuda/families/evoformer chooses the values.
#pragma once

namespace foveal::evoformer {

template <class Config>
concept AttentionConfig = requires {
  typename Config::Element;     // The dtype of Q, K and V.
  typename Config::Result;      // The dtype that it stores.
  typename Config::Out;         // O's dtype.
  typename Config::PairBias;    // The pair bias's dtype.
  bool{Config::kHasPairBias};   // A key bias is always there, since it also masks the end of the keys.
  bool{Config::kKeyBiasFirst};  // The order in which the two biases are added.
  bool{Config::kBiasGradient};  // It adds up the gradient of its bias: the pair's with dQ, the key's with dK.
  bool{Config::kOrderedReduction};  // A block takes several groups of sequences in turn, so that sums repeat.
  bool{Config::kRedoes};            // The forward does only the rows that Hopper's has left.
  bool{Config::kOwnsKeys};          // A block owns keys and streams queries. Otherwise the reverse.
  int{Config::kWidth};              // The head size, rounded up.
  int{Config::kTileRows};           // The rows that a block owns in each of its sequences.
  int{Config::kBlockSequences};     // The sequences that share a block's pair-bias tile.
  int{Config::kStrips};             // The strips of 16 rows that a warp has in each of its sequences.
  int{Config::kWarpSequences};      // The sequences of a warp.
  int{Config::kChunkColumns};       // The columns of a step that a warp holds in registers at a time.
  int{Config::kStages};             // Buffers for the streamed tiles.
  int{Config::kSharedBytes};        // The shared memory that it is launched with.
};

}  // namespace foveal::evoformer
