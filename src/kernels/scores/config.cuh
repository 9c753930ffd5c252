// What the score and mask code needs of a kernel's Config.
//
// A Config is a struct of types and constants that the host writes for each call (cuda/plan/kernel_config.h),
// and that NVRTC instantiates the kernel with. Each kernel declares its own as a concept, which builds on
// these.
#pragma once

#include "rules/features.h"

namespace foveal {

template <class Bias>
concept GivenBias = requires {
  typename Bias::Element;      // Its dtype.
  bool{Bias::kVariesByQuery};  // False if it is broadcast along the queries.
  bool{Bias::kVariesByKey};    // False if it is broadcast along the keys.
};

template <class Bias>
concept SummedBias = requires {
  typename Bias::Sum;        // The type of its gradient's sums.
  bool{Bias::kSumsByQuery};  // Its gradient has a row for each query.
};

template <class Bias>
concept BiasConfig = (!Bias::kGiven || GivenBias<Bias>) && (!Bias::kSummed || SummedBias<Bias>) && requires {
  bool{Bias::kGiven};   // The call has this bias.
  bool{Bias::kStaged};  // The kernel brings it through shared memory. Otherwise threads read it in place.
  bool{Bias::kSummed};  // The kernel adds up its gradient.
};

template <class Config>
concept ScoreConfig = requires {
  typename Config::Element;                          // Q's dtype in the products.
  Features{Config::kTerms};                          // The call's kScoreTerms.
  bool{Config::kFoldsScale};                         // The scale waits for the softmax; see logit_unit.
  requires BiasConfig<typename Config::FirstBias>;   // Added first.
  requires BiasConfig<typename Config::SecondBias>;  // Added second.
  typename Config::ScoreFunction;                    // Comes after them; see cuda/plan/functions/source.h.
  typename Config::MaskFunction;                     // Either may be NoFunction.
  int{Config::kLearnedTensors};                      // A bit for each captured tensor whose gradient it sums.
  bool{Config::kExactSums};                          // Those sums must not depend on their order.
  bool{Config::kDropout};                            // The call has dropout.
  bool{Config::kQuantised};                          // K and V are fp8, and may have scales.
  bool{Config::kPaged};                              // K and V are pools of pages.
};

template <class Config>
concept MaskConfig = requires {
  Features{Config::kMasks};      // The call's kMaskKinds but the band, which every kernel applies.
  bool{Config::kPackedMask};     // The dense mask's partial tiles have been packed into bits.
  bool{Config::kPacksFunction};  // The mask function has FunctionSteps.
  int{Config::kTileQueries};     // The queries of a tile of scores.
  int{Config::kTileKeys};        // Its keys.
  bool{Config::kOwnsKeys};  // A block owns keys and streams queries, as for dK and dV. Otherwise the reverse.
  bool{Config::kPacksHeads};   // A tile's rows are pairs of a query and a head; see tiles/query_rows.cuh.
  bool{Config::kNamesKeys};    // A tile is heads of one query under key_indices; see schedule/list_walk.cuh.
  bool{Config::kChunks};       // The forward sums its keys in chunks; see schedule/chunks.h.
  bool{Config::kSharesTiles};  // A sequence may have seams; see schedule/shared_tiles.cuh.
};

template <class Config>
concept TileRulesConfig = ScoreConfig<Config> && MaskConfig<Config>;

}  // namespace foveal
