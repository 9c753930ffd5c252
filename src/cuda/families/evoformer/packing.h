// Plans the packed copies of the biases, and the sums of the pair bias's gradient.
#pragma once

#include <array>

#include "core/problem.h"
#include "cuda/plan/launch_plan.h"
#include "kernels/families/evoformer/params.h"

namespace foveal::cuda::evoformer {

/// A PackedKeyBias or PackedPairs in the workspace.
template <class Packed>
struct Planned {
  Packed layout{};
  Address address{};

  [[nodiscard]] Packed in(void* workspace) const {
    Packed packed = layout;
    packed.data = static_cast<decltype(packed.data)>(address.in(workspace));
    return packed;
  }
};

struct PackedBiases {
  Planned<foveal::evoformer::PackedKeyBias> key;
  /// For the forward or the dQ kernel, and for the dK/dV kernel or Hopper's forward.
  std::array<Planned<foveal::evoformer::PackedPairs>, 2> pairs;
  Planned<foveal::evoformer::PackedPairs> pair_sums;
  /// For Hopper's forward.
  Address key_terms{};
  Address claimed{};
};

struct PackingOrder {
  core::InputBroadcast key_bias;
  core::InputBroadcast pair_bias;
  /// The rows that a block owns of the queries and of the keys; 0 if no kernel does.
  std::array<int, 2> tile_rows;
  /// How many sets of sums the pair bias's gradient has.
  int sums = 0;
  /// The second copy is then for Hopper's forward, which owns queries too.
  bool for_hopper = false;
};

PackedBiases pack_biases(LaunchPlan& plan, const core::Problem& problem, const PackingOrder& order);

void unpack_pair_gradient(LaunchPlan& plan, const PackedBiases& biases,
                          const core::OutputBroadcast& gradient);

}  // namespace foveal::cuda::evoformer
