#include "core/checks/indices.h"

#include <string>

#include "core/checks/broadcast.h"
#include "core/text.h"
#include "rules/band.h"

namespace foveal::core {
namespace {

/// One side of a problem, whose index arrays the host can read.
class LayoutCheck {
 public:
  /// `side` is "q" or "k", with which that side's argument names end.
  LayoutCheck(const char* side, const rules::Layout& layout, int batch_size)
      : side_(side), layout_(layout), batch_size_(batch_size) {}

  /// Passes exactly when `Layout::is_out_of_range` holds for no sequence.
  void check_ranges(const Coverage& coverage) const {
    if (layout_.packed())
      check_boundaries(fmt::format("cu_seqlens_{}", side_).c_str(), side_, layout_, batch_size_);
    for (int batch = 0; batch < batch_size_; ++batch) {
      i64 start = layout_.packed() ? layout_.boundaries[batch] : 0;
      const i64 end = ends_at_boundary() ? layout_.boundaries[batch + 1] : layout_.rows;
      if (layout_.starts.given()) start += checked_count("starts_", layout_.starts, batch, end - start);
      const i64 room = end - start;
      const i64 length =
          layout_.lengths.given() ? checked_count("seqlens_", layout_.lengths, batch, room) : room;
      if (length > layout_.longest) {
        refuse("{} covers {} rows of {}, but must cover the {} that {}{} gives sequence {}", coverage.name,
               coverage.rows, side_, length, source_of_lengths(), side_, batch);
      }
    }
  }

  /// `who` is what needs the order.
  void check_order(const char* who) const {
    for (int batch = 1; batch < batch_size_; ++batch) {
      if (!layout_.overlaps_previous(batch)) continue;
      refuse(
          "cu_seqlens_{} and seqlens_{} start sequence {} at row {}, before sequence {} ends at row {}, but "
          "{} must be in order and not overlap",
          side_, side_, batch, layout_.span(batch).start, batch - 1, layout_.span(batch - 1).end(), who);
    }
  }

 private:
  [[nodiscard]] bool ends_at_boundary() const { return layout_.packed() && !layout_.lengths.given(); }

  [[nodiscard]] const char* source_of_lengths() const {
    if (layout_.lengths.given()) return "seqlens_";
    return layout_.packed() ? "cu_seqlens_" : "starts_";
  }

  [[nodiscard]] std::string quote(const char* stem, const rules::IndexArray& array, i64 at) const {
    return fmt::format("{}{}[{}] is {}", stem, side_, at, array[at]);
  }

  i64 checked_count(const char* stem, const rules::IndexArray& counts, int batch, i64 room) const {
    if (counts[batch] < 0 || counts[batch] > room) {
      refuse("{}, but must be from 0 to {}, the rows that {} has left for that sequence",
             quote(stem, counts, batch), room, side_);
    }
    return counts[batch];
  }

  const char* side_;
  rules::Layout layout_;
  int batch_size_;
};

void check_page(const rules::PageTable& table, int batch, int entry) {
  if (table.page(batch, entry) >= 0) return;
  const i64 page = table.entries[batch * table.batch_stride + entry * table.entry_stride];
  refuse(
      "page_table[{}, {}] is {}, but holds keys in use, so it must be at least 0 and less than {}, the "
      "page count of k",
      batch, entry, page, table.pool_pages);
}

/// Looks only at the entries that hold a key in use.
void check_pages(const rules::PageTable& table, const rules::Sequences& sequences, const rules::Band& band) {
  for (int batch = 0; batch < sequences.batch_size; ++batch) {
    const rules::Sequence sequence = sequences[batch];
    const Interval entries = table.entries_of(sequence.keys, rules::BandMask(band, sequence).keys_in_use());
    for (int entry = entries.begin; entry < entries.end; ++entry) check_page(table, batch, entry);
  }
}

/// A key is in use only if a query names it within its band, so only such a key needs a page.
void check_key_indices(const Problem& problem, const rules::Sequence& sequence, int query, int key_head) {
  const rules::PageTable& pages = problem.pages;
  const Interval seen = problem.band_of(sequence).keys_of(query);
  for (int slot = 0; slot < problem.key_indices.count; ++slot) {
    const i64 key = problem.key_index(sequence, query, key_head, slot);
    if (key >= sequence.keys.length) {
      refuse(
          "key_indices names key {} for query {} of sequence {}, but that sequence has {} keys; an entry "
          "must be less than that, or negative for no key",
          key, query, sequence.batch, sequence.keys.length);
    }
    if (pages.given() && key >= seen.begin && key < seen.end)
      check_page(pages, sequence.batch, (sequence.keys.start + static_cast<int>(key)) / pages.page_size);
  }
}

void check_key_indices(const Problem& problem) {
  // Blocks name no key past the end.
  if (problem.has(Features::token_blocks) && !problem.pages.given()) return;
  const bool is_shared = problem.key_indices.strides.head == 0 && !problem.has(Features::token_blocks);
  const int lists = is_shared ? lesser(problem.key_heads, 1) : problem.key_heads;
  for (int batch = 0; batch < problem.sequences.batch_size; ++batch) {
    const rules::Sequence sequence = problem.sequences[batch];
    for (int query = 0; query < sequence.queries.length; ++query) {
      for (int key_head = 0; key_head < lists; ++key_head)
        check_key_indices(problem, sequence, query, key_head);
    }
  }
}

}  // namespace

void check_boundaries(const char* name, const char* tensor, const rules::Layout& layout, int batch_size) {
  const rules::IndexArray& boundaries = layout.boundaries;
  const auto entry = [&](int at) { return fmt::format("{}[{}] is {}", name, at, boundaries[at]); };
  for (int at = 0; at <= batch_size; ++at) {
    if (boundaries[at] < 0 || boundaries[at] > layout.rows) {
      refuse("{}, but must be from 0 to {}, the row count of {}", entry(at), layout.rows, tensor);
    }
    if (!layout.lengths.given() && at > 0 && boundaries[at] < boundaries[at - 1]) {
      refuse("{} and {}, but the entries must not decrease", entry(at), entry(at - 1));
    }
  }
}

void check_indices(const Problem& problem, Pass pass) {
  const rules::Sequences& sequences = problem.sequences;
  const LayoutCheck queries("q", sequences.queries, sequences.batch_size);
  queries.check_ranges(query_coverage(problem));
  queries.check_order("query sequences");

  const LayoutCheck keys("k", sequences.keys, sequences.batch_size);
  keys.check_ranges(key_coverage(problem));
  if (pass == Pass::backward) keys.check_order("for a backward, key sequences");
  if (pass == Pass::quantise) keys.check_order("to be quantised, key sequences");
  if (problem.has(Features::key_indices)) return check_key_indices(problem);
  if (problem.pages.given()) check_pages(problem.pages, sequences, problem.mask.band);
}

}  // namespace foveal::core
