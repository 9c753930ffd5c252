// The Config of each Hopper kernel; see scores/config.cuh. cuda/families/sm90 chooses the values.
#pragma once

#include "kernels/backward/delta.cuh"
#include "kernels/schedule/config.cuh"

namespace foveal::sm90 {

template <class Config>
concept SharedConfig = TileKernelConfig<Config> && requires {
  int{Config::kOwnedStages};       // Buffers for the owned tile. With two, the next item loads early.
  int{Config::kBiasStages};        // Buffers for the staged bias; 0 if there is none.
  typename Config::StagedElement;  // Its dtype.
  int{Config::kProducerWarps};  // The warps that load the streamed tiles: 1, 2, or a warpgroup of their own.
  int{Config::kBoxKeys};        // The keys in one TMA copy, which must not cross the end of a page.
};

template <class Config>
concept ForwardConfig = SharedConfig<Config> && ForwardKernelConfig<Config> && requires {
  int{Config::kStreamedStages};       // Buffers for K, and as many for V.
  bool{Config::kQueriesInRegisters};  // Q K^T takes Q from registers instead of shared memory.
  bool{Config::kInTurn};              // Nothing overlaps within a warpgroup.
  bool{Config::kPingPong};            // Warpgroups start their products in a fixed order.
  bool{Config::kPreparesEarly};       // Masks and dropout do their work before the products start, not after.
  bool{Config::kSkipsSteps};          // A warpgroup skips the steps that the band hides from all its rows.
  bool{Config::kSkipsCells};          // A warpgroup skips the steps in which its cells are hidden.
  bool{Config::kStagesChunks};        // The sum of the earlier chunks is kept in shared memory.
  int{Config::kStagedChannels};       // How many of O go through shared memory and TMA at once, or 0.
};

template <class Config>
concept DkDvConfig = SharedConfig<Config> && (!Config::kFusedPasses || DeltaConfig<Config>) && requires {
  bool{Config::kGradQ};                 // It also adds its share of dQ to fp32 sums.
  bool{Config::kStoresGradScores};      // Given room, it stores dS for dQ; see stored/layout.h.
  bool{Config::kPaired};                // Both warpgroups have the same keys: one makes dV, and the other dK.
  bool{Config::kOverlapsExponentials};  // P = exp(S - LSE) is forced to run under dP = dO V^T.
  bool{Config::kEarlyTerms};   // The LSEs go into registers before the first product; see early_terms.cuh.
  int{Config::kHeldChannels};  // The channels of V that stay in registers; see held_rows.cuh.
  bool{Config::kFusedPasses};  // Spare warps may preprocess and postprocess; see fused_passes.cuh.
};

template <class Config>
concept DqConfig = SharedConfig<Config> && DqKernelConfig<Config> && DeltaConfig<Config>;

template <class Config>
concept ProductConfig = MaskConfig<Config> && requires {
  typename Config::Element;     // The dtype of dS and K.
  typename Config::Result;      // That of dQ.
  int{Config::kHeadSize};       // Of K, rounded up to 16.
  int{Config::kStages};         // Buffers for a strip of K and its dS.
  int{Config::kStoredKeys};     // The keys of the dK/dV kernel's tile.
  int{Config::kStoredQueries};  // The queries of its step.

  typename Config::MaskFunction;  // NoFunction. This and the rest are for skeleton.cuh and the schedule.
  bool{Config::kRegular};         // True, since the sequences are all alike.
  bool{Config::kListed};          // False, for the same reason.
  bool{Config::kQuantised};       // False.
  int{Config::kProducerWarps};    // 1.
};

}  // namespace foveal::sm90
