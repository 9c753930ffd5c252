#include "cuda/families/sm90/tensor_map.h"

#include <algorithm>
#include <array>

#include "cuda/runtime/driver.h"

namespace foveal::cuda::sm90 {

using foveal::sm90::TileSource;

TileSource tile_source(const DeviceTensor& tensor, int tile_rows, void* workspace, int box_bytes) {
  const auto element_bytes = static_cast<i64>(core::size_of(tensor.dtype));
  const rules::Strides& strides = tensor.strides;
  // A lone row's stride means nothing, but the driver wants a valid one.
  const i64 row_bytes = tensor.extent.rows > 1 ? strides.row * element_bytes : 16;
  TileSource source{.strides = {.outer = strides.outer * element_bytes,
                                .inner = strides.inner * element_bytes,
                                .row = row_bytes,
                                .head = strides.head * element_bytes},
                    .rows = tensor.extent.rows};
  if (tensor.extent.batch_size == 0 || tensor.extent.rows == 0 || tensor.extent.heads == 0) return source;

  constexpr cuuint64_t kAxisSize = cuuint64_t{1} << TileSource::kAxisBits;
  const std::array<cuuint64_t, 4> sizes{static_cast<cuuint64_t>(tensor.width),
                                        static_cast<cuuint64_t>(source.rows), kAxisSize, kAxisSize};
  const std::array<cuuint64_t, 3> byte_strides{static_cast<cuuint64_t>(row_bytes),
                                               cuuint64_t{1} << TileSource::kFineStrideBits,
                                               cuuint64_t{1} << TileSource::kCoarseStrideBits};
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(box_bytes / element_bytes),
                                      static_cast<cuuint32_t>(tile_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  static_assert(sizeof(source.map) == sizeof(CUtensorMap));
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, type, sizes.size(), tensor.address.in(workspace), sizes.data(), byte_strides.data(),
            box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA ");
  std::ranges::copy(map.opaque, source.map);
  return source;
}

}  // namespace foveal::cuda::sm90
