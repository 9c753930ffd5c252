// Brings a GPU's index tensors to where the host can check them.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <vector>

#include "cuda/device.h"
#include "rules/pages.h"
#include "rules/sequences.h"

namespace foveal::core {

/// Host copies of index arrays, which last as long as this does.
class HostCopies {
 public:
  HostCopies(int device, void* stream) : device_(device), stream_(static_cast<CUstream>(stream)) {}

  rules::Layout of(const rules::Layout& layout, i64 batch_size) {
    return {.boundaries = of(layout.boundaries, batch_size + 1),
            .starts = of(layout.starts, batch_size),
            .lengths = of(layout.lengths, batch_size),
            .rows = layout.rows,
            .longest = layout.longest};
  }

  rules::PageTable of(rules::PageTable table, i64 batch_size, int rows) {
    if (batch_size == 0 || rows == 0) return table;
    const i64 last_entry = (rows - 1) / table.page_size;
    table.entries =
        between(table.entries, (batch_size - 1) * table.batch_stride, last_entry * table.entry_stride);
    return table;
  }

  rules::IndexArray of(const rules::IndexArray& array, i64 count) {
    return array.given() && count > 0 ? between(array, (count - 1) * array.stride, 0) : array;
  }

 private:
  /// Copies everything that two axes span, given the offset of each one's last entry, so that any strides
  /// take one transfer.
  rules::IndexArray between(rules::IndexArray array, i64 last_row, i64 last_column) {
    const i64 entry_bytes = array.is_int64 ? 8 : 4;
    const i64 lowest = (lesser<i64>(last_row, 0) + lesser<i64>(last_column, 0)) * entry_bytes;
    std::vector<std::byte>& copy =
        buffers_.emplace_back((std::abs(last_row) + std::abs(last_column) + 1) * entry_bytes);
    cuda::copy_to_host(copy.data(), static_cast<const std::byte*>(array.data) + lowest, copy.size(), device_,
                       stream_);
    array.data = copy.data() - lowest;
    return array;
  }

  int device_;
  CUstream stream_;
  std::vector<std::vector<std::byte>> buffers_;
};

}  // namespace foveal::core
