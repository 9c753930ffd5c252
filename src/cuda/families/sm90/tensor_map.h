// Describes a tensor to TMA; kernels/families/sm90/tile_source.h explains the axes.
#pragma once

#include "cuda/plan/staging.h"
#include "kernels/families/sm90/tile_source.h"

namespace foveal::cuda::sm90 {

/// The tensor has been staged. A row of a box has 128 or 64 bytes, and the swizzle of that size.
foveal::sm90::TileSource tile_source(const DeviceTensor& tensor, int tile_rows, void* workspace,
                                     int box_bytes = 128);

}  // namespace foveal::cuda::sm90
