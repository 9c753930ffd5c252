#include "cuda/decode/tiling.h"

#include <bit>

#include "kernels/decode/params.h"
#include "kernels/sm90/params.h"

namespace foveal::cuda::decode {
namespace {

constexpr int kWarpRows = 16;
constexpr int kUsualWarps = 4;
constexpr int kStageBytes = 32 << 10;
/// The system keeps this much of a multiprocessor's shared memory for each block.
constexpr int kReservedBytes = 1024;
/// What the kernel holds beside its tiles, with their alignment.
constexpr int kOtherBytes = 1024;

/// One row of a tile in shared memory, which holds whole panels of 128 bytes.
int row_bytes(int columns, DType dtype) {
  return round_up(columns * static_cast<int>(core::size_of(dtype)), 128);
}

int power_of_two_below(int number) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(number))); }

}  // namespace

Tiling choose_tiling(const core::Problem& problem, i64 rows) {
  const DType cached = problem.k.dtype;
  const bool fp32 = cached == DType::float32;
  // Matrix loads take 32 bytes of a row at a time.
  const int channel_step = cached == DType::float8_e4m3 ? 32 : 16;
  Tiling tiling{.head_size = round_up(problem.head_size, channel_step),
                .value_size = round_up(problem.value_size, channel_step),
                .rows = static_cast<int>(std::bit_ceil(clamped<u64>(rows, kWarpRows, fp32 ? 64 : 128)))};
  tiling.warps = greater(tiling.rows / kWarpRows, kUsualWarps);

  const int key_warps = tiling.warps * kWarpRows / tiling.rows;
  const int key_bytes = row_bytes(tiling.head_size, cached) + row_bytes(tiling.value_size, cached);
  const int fewest_in_warp = fp32 ? 8 : 16;
  tiling.keys = clamped(power_of_two_below(kStageBytes / key_bytes), key_warps * fewest_in_warp,
                        lesser(key_warps * 4 * fewest_in_warp, 128));

  const int query_bytes = tiling.rows * row_bytes(tiling.head_size, problem.q.dtype);
  const int traded_row_bytes = (tiling.value_size + foveal::decode::kTradedRowPadding) * int{sizeof(float)} +
                               int{sizeof(foveal::decode::PartStats)};
  const int traded_bytes = round_up(tiling.warps * kWarpRows * traded_row_bytes, 1024);
  const auto bytes_with = [&](int stages) {
    return kOtherBytes + greater(query_bytes + stages * tiling.keys * key_bytes, traded_bytes);
  };
  // Two stages in flight on a multiprocessor keep memory busy, and more make it slower.
  const bool two_fit =
      tiling.warps == kUsualWarps && 2 * bytes_with(2) + kReservedBytes <= foveal::sm90::kSharedBytes;
  tiling.blocks_in_multiprocessor = two_fit ? 2 : 1;
  tiling.stages = two_fit || bytes_with(3) > foveal::sm90::kSharedBytes ? 2 : 3;
  tiling.shared_bytes = bytes_with(tiling.stages);
  return tiling;
}

}  // namespace foveal::cuda::decode
