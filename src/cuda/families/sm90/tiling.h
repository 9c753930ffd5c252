// What the Hopper kernels' tilings have in common: the budgets of registers and shared memory.
#pragma once

#include <optional>

#include "core/problem.h"
#include "cuda/plan/attention.h"
#include "kernels/families/sm90/params.h"

namespace foveal::cuda::sm90 {

using foveal::sm90::kWarpgroupRows;

struct Tiling : TileShape {
  /// Buffers in shared memory for the tiles that a block owns, for those it streams, and for the staged bias.
  int owned_stages = 1;
  int streamed_stages = foveal::sm90::kStreamedStages;
  int bias_stages = 0;
  /// K and V come by cp.async.
  bool gathers = false;
  int producer_warps = 1;
  /// A further warpgroup gathers them, or converts fp8.
  bool has_helpers = false;
  bool fp8_products = false;
};

/// A product in fp8 sums 32 channels at a time.
inline int compiled_head_size(const core::Problem& problem, const Tiling& tiling) {
  return tiling.fp8_products ? round_up(problem.head_size, 32) : compiled_size(problem.head_size);
}

/// Bytes of shared memory.
struct Footprint {
  int owned_row;
  int streamed_row;
  /// For each element; 0 if no bias is staged.
  int staged_bias;
  int other = 0;
};

inline int row_bytes(int columns) { return shared_row_bytes(columns, DType::float16); }

/// A thread's registers that its tiles may fill, with that many consumer warpgroups.
constexpr int tile_registers(int groups) { return groups == 2 ? 192 : groups == 3 ? 128 : 80; }

/// Whether shared memory holds the tiling with its present stages.
bool fits(const Tiling& tiling, const Footprint& bytes);

/// Narrows the streamed tile until the fewest stages fit. Spends what is left on the bias.
void fit(Tiling& tiling, const Footprint& bytes, int fewest_bias_stages = 1);

/// Doubles one of the tiling's counts of stages, if that fits.
void deepen(Tiling& tiling, int Tiling::* stages, const Footprint& bytes);

/// Which bias comes through shared memory: the first that varies by query and by key.
std::optional<int> staged_bias(const core::Problem& problem);

/// As in Footprint.
inline int staged_bias_bytes(const core::Problem& problem) {
  const std::optional<int> index = staged_bias(problem);
  return index ? static_cast<int>(core::size_of(problem.bias[*index].dtype)) : 0;
}

/// Whether a score needs no work beyond the softmax's.
bool is_plain(const core::Problem& problem);

}  // namespace foveal::cuda::sm90
