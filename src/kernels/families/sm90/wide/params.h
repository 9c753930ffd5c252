// The arguments of the kernels for wide heads.
#pragma once

#include "kernels/families/sm90/params.h"

namespace foveal::sm90::wide {

/// Shared memory for all but the tiles: barriers, the work queue, and what travels with a step.
inline constexpr int kControlBytes = 3 * 1024;

/// The channels of an owned tile that a backward kernel may keep in registers, to make room for a stage.
inline constexpr int kHeldChannels = 64;

/// Where a kernel says that an entry of key_indices is at fault.
struct IndexFaults {
  ScheduleState* state = nullptr;
  int* of_sequences = nullptr;
};

struct ForwardParams : sm90::ForwardParams {
  /// With mixed keys (core/problem.h), `k_rows` are their narrow channels, and these are the rest.
  Rows tail{};
  Rows k_scales{};
  IndexFaults faults{};
};

struct BackwardParams : SharedBackwardParams {
  /// Under key_indices, where dK and dV are scattered to.
  KeyGradients key_gradients{};
  Rows q_rows{};
  Rows k_rows{};
  Rows v_rows{};
  Rows grad_out_rows{};
  Rows grad_lse{};
  /// The gradient of the owned rows, and where a part leaves its fp32 sums.
  Rows result{};
  Rows partial{};
  IndexFaults faults{};
  /// scale = mantissa * power, where the second is a power of two; see scatter.cuh.
  float scale_mantissa = 1;
  float scale_power = 1;
};

}  // namespace foveal::sm90::wide
