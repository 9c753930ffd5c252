// Brings a GPU's index tensors to where the host can check them.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <initializer_list>
#include <vector>

#include "core/problem.h"
#include "cuda/runtime/device.h"
#include "rules/append.h"

namespace foveal::api {

/// Host copies of index arrays, which last as long as this does.
class HostCopies {
 public:
  HostCopies(int device, void* stream) : device_(device), stream_(static_cast<CUstream>(stream)) {}

  core::Problem of(core::Problem problem) {
    rules::Sequences& sequences = problem.sequences;
    sequences.queries = of(sequences.queries, sequences.batch_size);
    sequences.keys = of(sequences.keys, sequences.batch_size);
    sequences.diagonals = of(sequences.diagonals, sequences.batch_size);
    problem.pages = of(problem.pages, sequences.batch_size, sequences.keys.rows);
    const int rows = sequences.queries.rows;
    if (rules::KeyIndices& named = problem.key_indices; named.entries.given() && named.count > 0 &&
                                                        rows > 0 && sequences.batch_size > 0 &&
                                                        problem.key_heads > 0) {
      const auto [outer, inner, row, head, channel] = named.strides;
      named.entries = between(named.entries, {(sequences.batch_size / sequences.inner_size - 1) * outer,
                                              (sequences.inner_size - 1) * inner, (rows - 1) * row,
                                              (problem.key_heads - 1) * head, (named.count - 1) * channel});
    }
    if (problem.has(Features::token_blocks) && rows > 0 && sequences.batch_size > 0 &&
        problem.query_heads > 0) {
      rules::BlockLists& lists = problem.mask.block_lists;
      const rules::BlockRow last{sequences.batch_size - 1, (problem.query_heads - 1) / lists.grid.heads_alike,
                                 sequences.queries.most_rows() - 1};
      lists.partial = of(lists.partial, last);
    }
    return problem;
  }

  rules::NewTokens of(rules::NewTokens tokens) {
    tokens.boundaries = of(tokens.boundaries, tokens.batch_size + 1);
    tokens.lengths = of(tokens.lengths, tokens.batch_size);
    tokens.pages = of(tokens.pages, tokens.batch_size, tokens.capacity);
    for (rules::TokenIndices* indices : {&tokens.slots, &tokens.positions}) {
      if (!indices->given()) continue;
      indices->entries = between(indices->entries, {(tokens.batch_size - 1) * indices->batch_stride,
                                                    (tokens.rows - 1) * indices->row_stride});
    }
    return tokens;
  }

 private:
  rules::Layout of(const rules::Layout& layout, i64 batch_size) {
    return {.boundaries = of(layout.boundaries, batch_size + 1),
            .starts = of(layout.starts, batch_size),
            .lengths = of(layout.lengths, batch_size),
            .rows = layout.rows,
            .longest = layout.longest};
  }

  rules::PageTable of(rules::PageTable table, i64 batch_size, int rows) {
    if (!table.given() || batch_size == 0 || rows == 0) return table;
    const i64 last_entry = (rows - 1) / table.page_size;
    table.entries =
        between(table.entries, {(batch_size - 1) * table.batch_stride, last_entry * table.entry_stride});
    return table;
  }

  rules::BlockList of(rules::BlockList list, rules::BlockRow last) {
    const auto copy = [&](const rules::IndexArray& array, const rules::BlockRowStrides& strides,
                          i64 last_slot) {
      return between(
          array, {last.batch * strides.batch, last.head * strides.head, last.row * strides.row, last_slot});
    };
    if (list.slots == 0 || last.row < 0) return {};
    list.entries = copy(list.entries, list.strides, (list.slots - 1) * list.slot_stride);
    if (list.counts.given()) list.counts = copy(list.counts, list.count_strides, 0);
    return list;
  }

  rules::IndexArray of(const rules::IndexArray& array, i64 count) {
    return array.given() && count > 0 ? between(array, {(count - 1) * array.stride}) : array;
  }

  /// Copies everything that some axes span, given the offset of each one's last entry, so that any strides
  /// take one transfer.
  rules::IndexArray between(rules::IndexArray array, std::initializer_list<i64> last_entries) {
    const i64 entry_bytes = array.is_int64 ? 8 : 4;
    i64 lowest = 0;
    i64 bytes = entry_bytes;
    for (const i64 last : last_entries) {
      lowest += lesser<i64>(last, 0) * entry_bytes;
      bytes += std::abs(last) * entry_bytes;
    }
    std::vector<std::byte>& copy = buffers_.emplace_back(bytes);
    cuda::copy_to_host(copy.data(), static_cast<const std::byte*>(array.data) + lowest, copy.size(), device_,
                       stream_);
    array.data = copy.data() - lowest;
    return array;
  }

  int device_;
  CUstream stream_;
  std::vector<std::vector<std::byte>> buffers_;
};

}  // namespace foveal::api
