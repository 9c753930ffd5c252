#include "cuda/evoformer/tiling.h"

#include "cuda/tune.h"
#include "kernels/evoformer/params.h"
#include "kernels/sm90/params.h"

namespace foveal::cuda::evoformer {
namespace {

namespace kernels = foveal::evoformer;

/// The system keeps this much of a multiprocessor's shared memory for each block.
constexpr int kReservedBytes = 1024;

/// A warp's accumulators and owned rows grow with the width, so wide heads get half as many.
Tiling warp_shape(Kernel kernel, int width) {
  const int share = width <= 32 ? 2 : 1;
  switch (kernel) {
    case Kernel::forward:
      return {.sequences = 2,
              .strips = 2,
              .warp_sequences = 1,
              .chunk_columns = 32,
              .blocks_in_multiprocessor = share};
    case Kernel::backward_keys:
    case Kernel::backward_queries:
      return {.sequences = 2,
              .strips = share,
              .warp_sequences = 1,
              .chunk_columns = 32,
              .blocks_in_multiprocessor = 1};
    default:
      return {.sequences = 2 * share,
              .strips = 1,
              .warp_sequences = 2 * share,
              .chunk_columns = 32,
              .blocks_in_multiprocessor = 1};
  }
}

int stage_bytes(const Tiling& tiling, const core::InputGrid& pair_bias, Kernel kernel) {
  const int tile = kernels::kStepColumns * round_up(4 * tiling.width, 128);
  const auto columns = static_cast<int>(
      kernel == Kernel::backward_keys ? query_terms_bytes(kernels::kStepColumns) : sizeof(kernels::KeyBias));
  const int pairs = pair_bias.given ? tiling.rows * static_cast<int>(core::size_of(pair_bias.dtype)) : 16 * 2;
  return round_up(tiling.sequences * (tile + columns) + pairs * kernels::kStepColumns, 1024);
}

}  // namespace

Tiling choose_tiling(const core::Problem& problem, const core::InputGrid& pair_bias, Kernel kernel) {
  const int width = round_up(greater(problem.head_size, problem.value_size), 16);
  Tiling tiling = warp_shape(kernel, width);
  tiling.width = width;
  tiling.rows = tiling.strips == 1 && tiling.warp_sequences == 1 ? 64 : 128;
  tiling.stages = 3;
  // Digits: rows / 32, sequences, strips, warp sequences, chunk / 16, stages, blocks.
  if (int code = tune(kernel == Kernel::forward         ? "E_F"
                      : kernel == Kernel::backward_keys ? "E_K"
                                                        : "E_Q",
                      0)) {
    tiling.blocks_in_multiprocessor = code % 10;
    tiling.stages = code / 10 % 10;
    tiling.chunk_columns = code / 100 % 10 * 16;
    tiling.warp_sequences = code / 1000 % 10;
    tiling.strips = code / 10000 % 10;
    tiling.sequences = code / 100000 % 10;
    tiling.rows = code / 1000000 * 32;
  }
  if (problem.sequences.inner_size == 1 || !pair_bias.given) tiling.sequences = tiling.warp_sequences = 1;

  const int stage = stage_bytes(tiling, pair_bias, kernel);
  const int room =
      (foveal::sm90::kSharedBytes + kReservedBytes) / tiling.blocks_in_multiprocessor - kReservedBytes;
  tiling.stages = clamped(room / stage, 2, tiling.stages);
  tiling.shared_bytes = tiling.stages * stage;
  return tiling;
}

}  // namespace foveal::cuda::evoformer
