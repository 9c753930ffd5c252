// What the Config of every persistent attention kernel has; see scores/config.cuh.
#pragma once

#include "kernels/scores/config.cuh"

namespace foveal {

template <class Config>
concept TileKernelConfig = TileRulesConfig<Config> && requires {
  typename Config::Result;  // The dtype that it stores.
  int{Config::kHeadSize};   // Of Q and K, rounded up to 16. Loads fill the difference with zeros.
  int{Config::kValueSize};  // The same for V.
  bool{Config::kRegular};   // It is scheduled by RegularSchedule, and has no code for Schedule.
  bool{Config::kListed};    // Its Schedule has a list.
};

/// What a forward has besides.
template <class Config>
concept ForwardKernelConfig = requires {
  typename Config::Cached;      // The dtype of K and V.
  bool{Config::kSplits};        // It can take a part of a tile.
  bool{Config::kLargestScore};  // It stores each row's largest score too.
  bool{Config::kGathers};       // It finds each key by itself; see tiles/gather.cuh.
  int{Config::kPieceBytes};     // The size of the aligned pieces that it then copies.
};

/// What a dQ kernel has besides.
template <class Config>
concept DqKernelConfig = requires {
  int{Config::kTermsQueries};    // The queries in a record of the backward workspace.
  bool{Config::kSumsRows};       // It also sums dS along each row; see backward/row_sums.cuh.
  bool{Config::kCorrectsDelta};  // It also corrects delta, likewise.
};

}  // namespace foveal
