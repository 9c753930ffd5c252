// Describes a tensor to the copy engine; kernels/sm90/tile_source.h explains the axes.
#pragma once

#include "cuda/staging.h"
#include "kernels/sm90/tile_source.h"

namespace foveal::cuda::sm90 {

/// The tensor has 16-bit elements and has been staged.
foveal::sm90::TileSource tile_source(const DeviceTensor& tensor, int tile_rows, void* workspace);

}  // namespace foveal::cuda::sm90
