#include "cuda/families/indexed/tiling.h"

#include <bit>
#include <utility>

#include "core/text.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/channel_slices.h"
#include "kernels/families/indexed/params.h"

namespace foveal::cuda::indexed {
namespace {

/// With more, a thread could not have 255 registers.
constexpr int kMostWarps = 8;
/// A slice starts on a panel of its tile.
constexpr int kPanelChannels = 64;

int shared_bytes(const Tiling& tiling, const core::Problem& problem, core::Pass pass) {
  const auto bytes = [&](int columns) { return shared_row_bytes(columns, problem.element()); };
  const int of_backward = bytes(problem.value_size) + 2 * bytes(tiling.keys);
  const int of_head = bytes(problem.head_size) + (pass == core::Pass::backward ? of_backward : 0);
  const int of_key = bytes(tiling.key_columns) + bytes(tiling.value_columns);
  return tiling.heads * of_head + tiling.stages * tiling.keys * of_key + foveal::indexed::kControlBytes;
}

}  // namespace

Tiling choose_tiling(const core::Problem& problem, const DeviceInfo& device, core::Pass pass) {
  const bool forward = pass == core::Pass::forward;
  const int channels = forward ? problem.value_size : problem.head_size;
  Tiling tiling{.heads = kWarpRows,
                .keys = problem.q.dtype == DType::float32 ? 16 : 32,
                .slices = ceil_div(channels, kMostChannels),
                .key_columns = compiled_size(problem.head_size),
                .value_columns = compiled_size(problem.value_size),
                .stages = 2};
  tiling.slice_channels = tiling.slices == 1 ? compiled_size(channels)
                                             : round_up(ceil_div(channels, tiling.slices), kPanelChannels);
  (forward ? tiling.value_columns : tiling.key_columns) = tiling.slices * tiling.slice_channels;
  const auto too_large = [&] {
    tiling.shared_bytes = shared_bytes(tiling, problem, pass);
    return tiling.shared_bytes > device.shared_bytes;
  };

  // The forward's bits depend on the keys of a step, so those go by neither the heads nor how V is held.
  if (forward && too_large()) tiling.keys = 16;
  // Otherwise the channels that round V up would be K's, and not zeros.
  if (problem.values_are_keys() && problem.value_size % 16 == 0)
    tiling.key_columns = greater(tiling.key_columns, std::exchange(tiling.value_columns, 0));
  const auto strips = static_cast<u32>(ceil_div(greater(problem.group_size(), 1), kWarpRows));
  tiling.heads *=
      static_cast<int>(lesser(std::bit_ceil(strips), std::bit_floor<u32>(kMostWarps / tiling.slices)));
  if (!forward && too_large()) tiling.keys = 16;
  while (too_large() && tiling.heads > kWarpRows) tiling.heads /= 2;
  if (too_large()) tiling.stages = 1;
  if (too_large()) {
    core::refuse(
        "key_indices with head sizes {} and {} in {} needs {} bytes of shared memory in the {}, but this GPU "
        "has {}; use a 16-bit dtype",
        problem.head_size, problem.value_size, problem.element(), tiling.shared_bytes,
        forward ? "forward" : "backward", device.shared_bytes);
  }
  return tiling;
}

}  // namespace foveal::cuda::indexed
