// Describes a tensor to TMA; kernels/families/sm90/tile_source.h explains the axes.
#pragma once

#include "cuda/plan/staging.h"
#include "kernels/families/sm90/tile_source.h"

namespace foveal::cuda::sm90 {

/// The tensor has 16-bit elements and has been staged.
foveal::sm90::TileSource tile_source(const DeviceTensor& tensor, int tile_rows, void* workspace);

}  // namespace foveal::cuda::sm90
