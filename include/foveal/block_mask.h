// Masks that go by blocks of queries and keys. Positions count from each sequence's start.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/function.h"
#include "foveal/resources.h"
#include "foveal/tensor.h"

namespace foveal {

struct BlockGrid {
  /// The queries and the keys in a block. Both are multiples of 64, but lists may also have 1 query.
  std::int64_t block_queries = 128;
  std::int64_t block_keys = 128;
  /// The lengths that the mask was made for, if it was made for some.
  std::optional<std::int64_t> queries{};
  std::optional<std::int64_t> keys{};
};

/// The blocks of keys that each block of queries sees. A negative entry names none, nor does one past the
/// sequence's end. A repeated one counts once.
struct BlockList {
  /// int32 or int64 [B or 1, Hq or Hk or 1, query blocks, n].
  TensorView indices{};
  /// The same without the last axis: how many of the n entries are in use.
  std::optional<TensorView> counts{};
};

/// It has either `list` or `classes`.
struct BlockMask {
  BlockGrid grid{};
  std::optional<BlockList> list{};
  /// Beside `list`: further blocks, to which the mask function does not apply.
  std::optional<BlockList> whole_list{};
  /// uint8 [B or 1, Hq or Hk or 1, query blocks, key blocks]. A block is hidden for 0, left to the mask
  /// function for 1, and otherwise wholly visible.
  std::optional<TensorView> classes{};
};

/// Fills in BlockMask::classes for a mask function. `grid` must have both lengths.
void classify_blocks(const Function& mask, const BlockGrid& grid, const MutableTensorView& classes,
                     const Resources& resources = {});

}  // namespace foveal
