#include "core/append.h"
#include "core/host_copies.h"
#include "core/index_check.h"
#include "core/text.h"

namespace foveal::core {
namespace {

void check_sequence(const rules::NewTokens& tokens, int batch) {
  const i64 length = tokens.lengths[batch];
  const i64 added =
      tokens.boundaries.given() ? tokens.boundaries[batch + 1] - tokens.boundaries[batch] : tokens.rows;
  const rules::PageTable& table = tokens.pages;
  if (length < 0) refuse({"seqlens[", batch, "] is ", length, ", but must not be negative"});
  if (added == 0) return;
  if (length > tokens.positions - added) {
    const char* cache = table.given() ? "page_table" : "k_cache";
    const bool overflows_cache = length > tokens.capacity - added;
    refuse({"seqlens[", batch, "] is ", length, " and that sequence gains ", added,
            ", but their sum must not exceed ", overflows_cache ? tokens.capacity : tokens.positions,
            ", the positions that ", overflows_cache ? cache : "rotary.cos", " has room for"});
  }
  if (!table.given()) return;
  for (i64 entry = length / table.page_size; entry * table.page_size < length + added; ++entry) {
    if (table.locate(batch, static_cast<int>(entry * table.page_size)).exists()) continue;
    refuse({"page_table[", batch, ", ", entry, "] is ",
            table.entries[batch * table.batch_stride + entry * table.entry_stride],
            ", but a new token goes there, so it must name one of the ", table.pool_pages,
            " pages of k_cache"});
  }
}

}  // namespace

void check_indices(const AppendProblem& problem, void* stream) {
  rules::NewTokens tokens = problem.tokens;
  HostCopies copies(problem.device.index, stream);
  if (problem.device.kind != DeviceKind::cpu) {
    tokens.boundaries = copies.of(tokens.boundaries, tokens.batch_size + 1);
    tokens.lengths = copies.of(tokens.lengths, tokens.batch_size);
    if (tokens.pages.given()) tokens.pages = copies.of(tokens.pages, tokens.batch_size, tokens.capacity);
  }
  if (tokens.boundaries.given()) {
    check_boundaries("cu_seqlens", "k", {.boundaries = tokens.boundaries, .rows = tokens.rows},
                     tokens.batch_size);
  }
  for (int batch = 0; batch < tokens.batch_size; ++batch) check_sequence(tokens, batch);
}

}  // namespace foveal::core
