#include "cuda/families/evoformer/tiling.h"

#include "kernels/families/evoformer/params.h"

namespace foveal::cuda::evoformer {
namespace {

namespace kernels = foveal::evoformer;

/// Blocks of four warps, several to an SM, so that one's start and end run under another's loop. A
/// warp's accumulators and owned rows grow with the width, so wide heads get fewer of them.
Tiling block_shape(Kernel kernel, int width) {
  const int share = width <= 32 ? 2 : 1;
  if (kernel == Kernel::forward) {
    return {.rows = 64,
            .sequences = 2,
            .strips = 2,
            .warp_sequences = 1,
            .chunk_columns = 32,
            .blocks_per_sm = 2 * share};
  }
  if (kernel == Kernel::backward_dkdv) {
    return {.rows = 64 * share,
            .sequences = 1,
            .strips = share,
            .warp_sequences = 1,
            .chunk_columns = 32 * share,
            .blocks_per_sm = 2};
  }
  return {.rows = 64,
          .sequences = 2,
          .strips = 1,
          .warp_sequences = 2,
          .chunk_columns = 32,
          .blocks_per_sm = 1 + share};
}

int stage_bytes(const Tiling& tiling, const core::InputBroadcast& pair_bias, Kernel kernel) {
  const int tile = kernels::kStepColumns * round_up(4 * tiling.width, 128);
  const auto columns = static_cast<int>(
      kernel == Kernel::backward_dkdv ? query_terms_bytes(kernels::kStepColumns) : sizeof(kernels::KeyBias));
  const int pairs = pair_bias.given ? tiling.rows * static_cast<int>(core::size_of(pair_bias.dtype)) : 16 * 2;
  return round_up(tiling.sequences * (tile + columns) + pairs * kernels::kStepColumns, 1024);
}

}  // namespace

Tiling choose_tiling(const core::Problem& problem, const DeviceInfo& device,
                     const core::InputBroadcast& pair_bias, Kernel kernel) {
  const int width = round_up(greater(problem.head_size, problem.value_size), 16);
  Tiling tiling = block_shape(kernel, width);
  tiling.width = width;
  tiling.stages = kernel == Kernel::backward_dkdv ? 3 : 2;
  if (problem.sequences.inner_size == 1 || !pair_bias.given) {
    tiling.sequences = tiling.warp_sequences = 1;
    tiling.rows = 64 * tiling.strips;
  }

  const int stage = stage_bytes(tiling, pair_bias, kernel);
  if (device.blocks_that_fit(tiling.stages * stage) < tiling.blocks_per_sm) tiling.stages = 2;
  tiling.shared_bytes = tiling.stages * stage;
  return tiling;
}

}  // namespace foveal::cuda::evoformer
