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
};

/// What a dQ kernel has besides.
template <class Config>
concept DqKernelConfig = requires {
  int{Config::kTermsQueries};  // The queries in a record of the backward workspace.
  bool{Config::kSumsRows};     // It also sums dS along each row; see backward/row_sums.cuh.
};

}  // namespace foveal
