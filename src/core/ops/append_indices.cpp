#include "core/checks/indices.h"
#include "core/ops/append.h"
#include "core/text.h"

namespace foveal::core {
namespace {

void check_sequence(const rules::NewTokens& tokens, int batch) {
  const i64 length = tokens.lengths[batch];
  const i64 added =
      tokens.boundaries.given() ? tokens.boundaries[batch + 1] - tokens.boundaries[batch] : tokens.rows;
  const rules::PageTable& table = tokens.pages;
  if (length < 0) refuse("seqlens[{}] is {}, but must not be negative", batch, length);
  if (added == 0) return;
  if (length > tokens.positions - added) {
    const char* cache = table.given() ? "page_table" : "k_cache";
    const bool overflows_cache = length > tokens.capacity - added;
    refuse(
        "seqlens[{}] is {} and that sequence gains {}, but their sum must not exceed {}, the positions that "
        "{} has room for",
        batch, length, added, overflows_cache ? tokens.capacity : tokens.positions,
        overflows_cache ? cache : "rotary.cos");
  }
  if (!table.given()) return;
  for (i64 entry = length / table.page_size; entry * table.page_size < length + added; ++entry) {
    if (table.locate(batch, static_cast<int>(entry * table.page_size)).exists()) continue;
    refuse(
        "page_table[{}, {}] is {}, but a new token goes there, so it must name one of the {} pages of "
        "k_cache",
        batch, entry, table.entries[batch * table.batch_stride + entry * table.entry_stride],
        table.pool_pages);
  }
}

}  // namespace

void check_indices(const rules::NewTokens& tokens) {
  if (tokens.boundaries.given()) {
    check_boundaries("cu_seqlens", "k", {.boundaries = tokens.boundaries, .rows = tokens.rows},
                     tokens.batch_size);
  }
  for (int batch = 0; batch < tokens.batch_size; ++batch) check_sequence(tokens, batch);
}

}  // namespace foveal::core
