#include "cuda/families/decode/tiling.h"

#include <bit>

#include "cuda/plan/attention.h"
#include "kernels/families/decode/params.h"

namespace foveal::cuda::decode {
namespace {

constexpr int kUsualWarps = 4;
constexpr int kStageBytes = 32 << 10;
/// What the kernel holds beside its tiles, with their alignment.
constexpr int kOtherBytes = 1024;

int power_of_two_below(int number) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(number))); }

/// A block waits for memory at the start of each sequence and head. Where those are many, more and smaller
/// blocks fill that wait.
int fewest_warps(const core::Problem& problem, const DeviceInfo& device) {
  if (problem.has(Features::batch_invariant)) return kUsualWarps;
  const i64 starts =
      i64{problem.sequences.batch_size} * problem.query_heads / sharing_heads(problem) / device.sm_count;
  const bool narrow = problem.head_size + problem.value_size <= 128;
  return starts >= 32 ? 1 : starts >= (narrow ? 2 : 6) ? 2 : kUsualWarps;
}

/// Completes a tiling that has its sizes, rows and warps, and tells whether it fits.
bool fits(Tiling& tiling, const core::Problem& problem, const DeviceInfo& device) {
  const DType cached = problem.k.dtype;
  const int key_warps = tiling.warps * kWarpRows / tiling.rows;
  const int key_bytes =
      shared_row_bytes(tiling.head_size, cached) + shared_row_bytes(tiling.value_size, cached);
  const int fewest_keys = key_warps * (cached == DType::float32 ? 8 : 16);
  // A lane finds at most one key.
  const int most_keys = lesser(4 * fewest_keys, 32 * lesser(tiling.warps, kUsualWarps));
  tiling.keys =
      clamped(power_of_two_below(kStageBytes * lesser(tiling.warps, kUsualWarps) / kUsualWarps / key_bytes),
              fewest_keys, most_keys);

  const int query_bytes = tiling.rows * shared_row_bytes(tiling.head_size, problem.element());
  const int traded_row_bytes =
      (tiling.value_size + foveal::decode::kTradedRowPadding) * int{sizeof(float)} + int{sizeof(PartStats)};
  const int traded_bytes = round_up(tiling.warps * kWarpRows * traded_row_bytes, 1024);
  // What else arrives with each key.
  const int staged_bytes = (tiling.stages_columns ? int{sizeof(rules::HiddenQueries)} : 0) +
                           (problem.has(Features::token_scales) ? 2 * int{sizeof(float)} : 0);
  const auto bytes_with = [&](int stages) {
    return kOtherBytes + round_up(stages * tiling.keys * staged_bytes, 1024) +
           greater(query_bytes + stages * tiling.keys * key_bytes, traded_bytes);
  };
  // Two stages in flight on an SM keep memory busy, and more make it slower.
  const bool two_fit = tiling.warps <= kUsualWarps && device.blocks_that_fit(bytes_with(2)) >= 2;
  tiling.blocks_per_sm =
      two_fit ? lesser(device.blocks_that_fit(bytes_with(2)), 2 * kUsualWarps / tiling.warps) : 1;
  tiling.stages = two_fit || bytes_with(3) > device.shared_bytes ? 2 : 3;
  tiling.shared_bytes = bytes_with(tiling.stages);
  return tiling.shared_bytes <= device.shared_bytes;
}

}  // namespace

Tiling choose_tiling(const core::Problem& problem, const DeviceInfo& device, i64 rows) {
  const DType cached = problem.k.dtype;
  // Matrix loads take 32 bytes of a row at a time.
  const int channel_step = core::is_fp8(cached) ? 32 : 16;
  const int most_rows = cached == DType::float32 ? 64 : 128;
  Tiling tiling{.head_size = round_up(problem.head_size, channel_step),
                .value_size = round_up(problem.value_size, channel_step),
                .rows = static_cast<int>(std::bit_ceil(clamped<u64>(rows, kWarpRows, most_rows)))};
  const rules::ColumnMask& columns = problem.mask.columns;
  tiling.stages_columns =
      columns.given() && problem.query_heads / columns.heads % sharing_heads(problem) == 0;
  tiling.warps = greater(tiling.rows / kWarpRows, fewest_warps(problem, device));
  while (!fits(tiling, problem, device) && tiling.warps > 1) {
    tiling.warps /= 2;
    tiling.rows = lesser(tiling.rows, tiling.warps * kWarpRows);
  }
  return tiling;
}

}  // namespace foveal::cuda::decode
