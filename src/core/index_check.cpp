#include "core/index_check.h"

#include <cstddef>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/grids.h"
#include "core/text.h"
#include "cuda/device.h"

namespace foveal::core {
namespace {

/// One side of a problem, whose index arrays the host can read.
class LayoutCheck {
 public:
  /// `side` is "q" or "k", with which that side's argument names end.
  LayoutCheck(const char* side, const rules::Layout& layout, int batch_size)
      : side_(side), layout_(layout), batch_size_(batch_size) {}

  /// Passes exactly when `Layout::span` has nothing to clamp.
  void check_ranges(const Coverage& coverage) const {
    if (layout_.packed()) check_boundaries();
    for (int batch = 0; batch < batch_size_; ++batch) {
      i64 start = layout_.packed() ? layout_.boundaries[batch] : 0;
      const i64 end = ends_at_boundary() ? layout_.boundaries[batch + 1] : layout_.rows;
      if (layout_.starts.given()) start += checked_count("starts_", layout_.starts, batch, end - start);
      const i64 room = end - start;
      const i64 length =
          layout_.lengths.given() ? checked_count("seqlens_", layout_.lengths, batch, room) : room;
      if (length > layout_.longest) {
        refuse({coverage.name, " covers ", coverage.rows, " rows of ", side_, ", but must cover the ", length,
                " that ", source_of_lengths(), side_, " gives sequence ", batch});
      }
    }
  }

  /// `who` is what needs the order.
  void check_order(const char* who) const {
    for (int batch = 1; batch < batch_size_; ++batch) {
      if (!layout_.overlaps_previous(batch)) continue;
      refuse({"cu_seqlens_", side_, " and seqlens_", side_, " start sequence ", batch, " at row ",
              layout_.span(batch).start, ", before sequence ", batch - 1, " ends at row ",
              layout_.span(batch - 1).end(), ", but ", who, " must be in order and not overlap"});
    }
  }

 private:
  [[nodiscard]] bool ends_at_boundary() const { return layout_.packed() && !layout_.lengths.given(); }

  [[nodiscard]] const char* source_of_lengths() const {
    if (layout_.lengths.given()) return "seqlens_";
    return layout_.packed() ? "cu_seqlens_" : "starts_";
  }

  [[nodiscard]] std::string quote(const char* stem, const rules::IndexArray& array, i64 at) const {
    return join({stem, side_, "[", at, "] is ", array[at]});
  }

  void check_boundaries() const {
    const rules::IndexArray& boundaries = layout_.boundaries;
    for (i64 at = 0; at <= batch_size_; ++at) {
      const auto entry = [&](i64 index) { return quote("cu_seqlens_", boundaries, index); };
      if (boundaries[at] < 0 || boundaries[at] > layout_.rows) {
        refuse({entry(at), ", but must be from 0 to ", layout_.rows, ", the row count of ", side_});
      }
      if (ends_at_boundary() && at > 0 && boundaries[at] < boundaries[at - 1]) {
        refuse({entry(at), " and ", entry(at - 1), ", but the entries must not decrease"});
      }
    }
  }

  i64 checked_count(const char* stem, const rules::IndexArray& counts, int batch, i64 room) const {
    if (counts[batch] < 0 || counts[batch] > room) {
      refuse({quote(stem, counts, batch), ", but must be from 0 to ", room, ", the rows that ", side_,
              " has left for that sequence"});
    }
    return counts[batch];
  }

  const char* side_;
  rules::Layout layout_;
  int batch_size_;
};

/// Looks only at the entries that hold a key in use.
void check_pages(const rules::PageTable& table, const rules::Layout& keys, int batch_size) {
  for (int batch = 0; batch < batch_size; ++batch) {
    const rules::Span span = keys.span(batch);
    if (span.length == 0) continue;
    for (int entry = span.start / table.page_size; entry < ceil_div(span.end(), table.page_size); ++entry) {
      const i64 page = table.entries[batch * table.batch_stride + entry * table.entry_stride];
      if (page >= 0 && page < table.pool_pages) continue;
      refuse({"page_table[", batch, ", ", entry, "] is ", page,
              ", but holds keys in use, so it must be at least 0 and less than ", table.pool_pages,
              ", the page count of k"});
    }
  }
}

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

 private:
  rules::IndexArray of(const rules::IndexArray& array, i64 count) {
    return array.given() && count > 0 ? between(array, (count - 1) * array.stride, 0) : array;
  }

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

}  // namespace

void check_indices(const Problem& problem, Pass pass, void* stream) {
  const rules::Sequences& sequences = problem.sequences;
  HostCopies copies(problem.device.index, stream);
  const auto on_host = [&](const auto& indices, auto... extent) {
    return problem.device.kind == DeviceKind::cpu ? indices
                                                  : copies.of(indices, sequences.batch_size, extent...);
  };

  const LayoutCheck queries("q", on_host(sequences.queries), sequences.batch_size);
  queries.check_ranges(query_coverage(problem));
  queries.check_order("query sequences");

  const rules::Layout key_layout = on_host(sequences.keys);
  const LayoutCheck keys("k", key_layout, sequences.batch_size);
  keys.check_ranges(key_coverage(problem));
  if (pass == Pass::backward) keys.check_order("for a backward, key sequences");
  if (problem.pages.given())
    check_pages(on_host(problem.pages, key_layout.rows), key_layout, sequences.batch_size);
}

}  // namespace foveal::core
