// Where the keys of a paged cache live.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::rules {

/// A row of a pool [pages, page_size, H, D], whose page stride is Strides::outer.
struct PagedRow {
  /// Negative if the table names no page of the pool. Such a key is hidden, and a write to it is dropped.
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

  /// `tensor_row` includes the sequence's start. Ask only about rows in use.
  [[nodiscard]] FOVEAL_PORTABLE PagedRow locate(int batch, int tensor_row) const {
    const i64 page = entries[batch * batch_stride + tensor_row / page_size * entry_stride];
    return {page >= 0 && page < pool_pages ? static_cast<int>(page) : -1, tensor_row % page_size};
  }
};

}  // namespace foveal::rules
