// Plans the packed copies of the biases, and the sums of the pair bias's gradient.
#pragma once

#include <array>

#include "core/problem.h"
#include "cuda/plan/staging.h"
#include "kernels/families/evoformer/params.h"

namespace foveal::cuda::evoformer {

/// A layout, such as PackedPairs, whose `data` will be in the workspace.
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

/// Where the HopperTables will be.
struct PlannedTables {
  Address key_addends{};
  Address large_rows{};
  Address summaries{};
  Address claimed{};

  [[nodiscard]] foveal::evoformer::HopperTables in(void* workspace) const {
    return {key_addends.in<foveal::evoformer::Addends>(workspace),
            large_rows.in<foveal::evoformer::LargeRows>(workspace),
            summaries.in<foveal::evoformer::KeySummary>(workspace), claimed.in<int>(workspace)};
  }
};

struct PackedBiases {
  Planned<foveal::evoformer::PackedKeyBias> key;
  /// For a kernel that owns queries, and for one that owns keys.
  std::array<Planned<foveal::evoformer::PackedPairs>, 2> pairs;
  Planned<foveal::evoformer::PackedPairs> pair_sums;
  PlannedTables tables;
};

struct PackingOrder {
  /// The rows that a block owns of the queries and of the keys; 0 if no kernel does.
  std::array<int, 2> tile_rows;
  /// How many sets of sums the pair bias's gradient has.
  int sums = 0;
  bool with_hopper_tables = false;
};

/// Sums repeat if each has one writer. Every reduction group then has its own set, so there are only enough
/// to fill the GPU.
inline int repeatable_reduction_groups(i64 resident_blocks, i64 blocks_in_reduction_group, int groups) {
  return static_cast<int>(clamped<i64>(resident_blocks / blocks_in_reduction_group, 1, groups));
}

/// The index, in Problem::bias, of the bias in each role. It need not be given.
struct BiasRoles {
  int key;
  int pair;
};

PackedBiases pack_biases(LaunchPlan& plan, const core::Problem& problem, BiasRoles roles,
                         const PackingOrder& order, const DeviceTensor& q, const DeviceTensor& k);

void unpack_pair_gradient(LaunchPlan& plan, const PackedBiases& biases,
                          const core::OutputBroadcast& gradient);

}  // namespace foveal::cuda::evoformer
