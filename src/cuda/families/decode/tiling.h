// Chooses the decode kernel's tiles from the bytes of a key and the rows that read it.
#pragma once

#include "core/problem.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda::decode {

struct Tiling {
  /// The head sizes that the kernel is compiled for; its loads fill the difference with zeros.
  int head_size = 0;
  int value_size = 0;
  int rows = 0;
  int keys = 0;
  int warps = 0;
  int stages = 0;
  int shared_bytes = 0;
  bool stages_columns = false;
  int blocks_per_sm = 0;
};

/// `rows` is how many pairs of query and head are expected to read each key head.
Tiling choose_tiling(const core::Problem& problem, const DeviceInfo& device, i64 rows);

}  // namespace foveal::cuda::decode
