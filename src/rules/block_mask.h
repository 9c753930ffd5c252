// Masks that go by blocks of queries and keys: lists of the visible ones, or a table of their classes. A
// `partial` block is left to the mask function, and is visible if there is none.
#pragma once

#include "rules/band.h"
#include "rules/divisor.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// Blocks are whole numbers of cells, which are this many queries by this many keys.
inline constexpr int kCellRows = 64;

/// Of a tensor [B or 1, mask heads, query blocks, ...].
struct BlockRowStrides {
  i64 batch = 0;
  i64 head = 0;
  i64 row = 0;
};

/// One block of queries of one mask head.
struct BlockRow {
  int batch;
  int head;
  int row;

  [[nodiscard]] FOVEAL_PORTABLE i64 offset(const BlockRowStrides& strides) const {
    return batch * strides.batch + head * strides.head + row * strides.row;
  }
};

struct BlockGrid {
  Divisor queries{};
  Divisor keys{};
  /// How many query heads in a row have the same mask head.
  Divisor heads_alike{};

  [[nodiscard]] FOVEAL_PORTABLE BlockRow row_of(const Sequence& sequence, int head, int query) const {
    return {sequence.batch, head / heads_alike, query / queries};
  }
};

/// The caller's tensors, which may hold any values. Their IndexArrays have a stride of 1.
struct BlockList {
  IndexArray entries{};
  BlockRowStrides strides{};
  i64 slot_stride = 0;
  int slots = 0;
  IndexArray counts{};
  BlockRowStrides count_strides{};

  [[nodiscard]] FOVEAL_PORTABLE int length(BlockRow row) const {
    return counts.given() ? static_cast<int>(clamped<i64>(counts[row.offset(count_strides)], 0, slots))
                          : slots;
  }

  /// -1 if the entry is none of the first `blocks`.
  [[nodiscard]] FOVEAL_PORTABLE int block(BlockRow row, int slot, int blocks = kMaxRows) const {
    const i64 entry = entries[row.offset(strides) + slot * slot_stride];
    return entry >= 0 && entry < blocks ? static_cast<int>(entry) : -1;
  }

  /// Whether one of the first `length` entries is that block.
  [[nodiscard]] FOVEAL_PORTABLE bool names(BlockRow row, int wanted, int length) const {
    bool found = false;
    for (int slot = 0; slot < length; ++slot) found |= block(row, slot) == wanted;
    return found;
  }
};

struct BlockClasses {
  BlockGrid grid{};
  /// Null if every block is partial.
  unsigned char* data = nullptr;
  BlockRowStrides strides{};
  i64 key_stride = 0;
  /// If set, a sequence's rows begin further on by its first query's block, which makes room for packed
  /// sequences.
  bool packed = false;

  [[nodiscard]] FOVEAL_PORTABLE unsigned char* row(const Sequence& sequence, int head, int query) const {
    BlockRow place = grid.row_of(sequence, head, query);
    if (packed) place.row += sequence.queries.start / grid.queries;
    return data + place.offset(strides);
  }

  /// The pair lies inside the sequence.
  [[nodiscard]] FOVEAL_PORTABLE TileClass of(const Sequence& sequence, int head, int query, int key) const {
    if (data == nullptr) return TileClass::partial;
    return static_cast<TileClass>(lesser<int>(row(sequence, head, query)[key / grid.keys * key_stride], 2));
  }
};

struct BlockLists {
  BlockGrid grid{};
  BlockList partial{};
  BlockList whole{};

  [[nodiscard]] FOVEAL_PORTABLE int slots() const { return partial.slots + whole.slots; }

  /// Takes both lists as one, with the whole blocks last. -1 if the slot names none of the sequence's.
  [[nodiscard]] FOVEAL_PORTABLE int block(const Sequence& sequence, BlockRow row, int slot) const {
    const bool is_whole = slot >= partial.slots;
    const BlockList& list = is_whole ? whole : partial;
    if (is_whole) slot -= partial.slots;
    return slot < list.length(row) ? list.block(row, slot, (sequence.keys.length + grid.keys - 1) / grid.keys)
                                   : -1;
  }

  /// It searches the lists, so it is for kernels that cannot walk them.
  [[nodiscard]] FOVEAL_PORTABLE TileClass of(const Sequence& sequence, int head, int query, int key) const {
    const BlockRow row = grid.row_of(sequence, head, query);
    if (whole.names(row, key / grid.keys, whole.length(row))) return TileClass::whole;
    return partial.names(row, key / grid.keys, partial.length(row)) ? TileClass::partial : TileClass::hidden;
  }

  /// Where each query has a list of its own, that stands for key_indices: the keys of its blocks, end to
  /// end. This is an entry of those.
  [[nodiscard]] FOVEAL_PORTABLE int key_index(const Sequence& sequence, int head, int query,
                                              int entry) const {
    const BlockRow row = grid.row_of(sequence, head, query);
    const int slot = entry / grid.keys;
    const int named = block(sequence, row, slot);
    if (named < 0 || partial.names(row, named, slot)) return -1;
    const int key = named * grid.keys + entry % grid.keys;
    return key < sequence.keys.length ? key : -1;
  }
};

}  // namespace foveal::rules
