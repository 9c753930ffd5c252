// Where the keys of a paged cache live.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// A row of a pool [pages, page_size, H, D], whose page stride is Strides::outer.
struct PagedRow {
  /// Negative if the table names no page of the pool. Such a key reads as zeros, and a write to it is
  /// dropped.
  int page = -1;
  int row = 0;

  [[nodiscard]] FOVEAL_PORTABLE bool exists() const { return page >= 0; }

  [[nodiscard]] FOVEAL_PORTABLE i64 offset(const Strides& strides, int head) const {
    return strides.offset({.outer = page}, head, row);
  }
};

/// The caller's table [B, pages], which may hold any values. A sequence's pages, laid end to end, stand for
/// the rows of its Layout.
struct PageTable {
  /// 0 if the cache is not paged.
  int page_size = 0;
  int pool_pages = 0;
  /// Its own stride is 1; the two below are the tensor's.
  IndexArray entries{};
  i64 batch_stride = 0;
  i64 entry_stride = 0;

  [[nodiscard]] FOVEAL_PORTABLE bool given() const { return page_size != 0; }

  [[nodiscard]] FOVEAL_PORTABLE i64 index(int batch, int entry) const {
    return batch * batch_stride + entry * entry_stride;
  }

  /// -1 if an entry with that value names no page of the pool.
  [[nodiscard]] FOVEAL_PORTABLE int checked(i64 named) const {
    return named >= 0 && named < pool_pages ? static_cast<int>(named) : -1;
  }

  [[nodiscard]] FOVEAL_PORTABLE int page(int batch, int entry) const {
    return checked(entries[index(batch, entry)]);
  }

  /// `tensor_row` includes the sequence's start. Ask only about the sequence's rows.
  [[nodiscard]] FOVEAL_PORTABLE PagedRow locate(int batch, int tensor_row) const {
    return {page(batch, tensor_row / page_size), tensor_row % page_size};
  }

  /// The entries that hold these keys of a sequence.
  [[nodiscard]] FOVEAL_PORTABLE Interval entries_of(Span sequence, Interval keys) const {
    if (keys.size() == 0) return {};
    return {(sequence.start + keys.begin) / page_size, ceil_div(sequence.start + keys.end, page_size)};
  }
};

}  // namespace foveal::rules
