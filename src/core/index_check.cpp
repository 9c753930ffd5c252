#include "core/index_check.h"

#include <cstdlib>
#include <string>
#include <string_view>

#include "core/grids.h"
#include "core/host_copies.h"
#include "core/text.h"
#include "rules/mask.h"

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
    if (layout_.packed()) check_boundaries(join({"cu_seqlens_", side_}).c_str(), side_, layout_, batch_size_);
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
void check_pages(const rules::PageTable& table, const rules::Sequences& sequences, const rules::Band& band) {
  for (int batch = 0; batch < sequences.batch_size; ++batch) {
    const rules::Sequence sequence = sequences[batch];
    const Interval entries = table.entries_of(sequence.keys, rules::BandMask(band, sequence).keys_in_use());
    for (int entry = entries.begin; entry < entries.end; ++entry) {
      if (table.page(batch, entry) >= 0) continue;
      const i64 page = table.entries[batch * table.batch_stride + entry * table.entry_stride];
      refuse({"page_table[", batch, ", ", entry, "] is ", page,
              ", but holds keys in use, so it must be at least 0 and less than ", table.pool_pages,
              ", the page count of k"});
    }
  }
}

}  // namespace

void check_boundaries(const char* name, const char* tensor, const rules::Layout& layout, int batch_size) {
  const rules::IndexArray& boundaries = layout.boundaries;
  const auto entry = [&](int at) { return join({name, "[", at, "] is ", boundaries[at]}); };
  for (int at = 0; at <= batch_size; ++at) {
    if (boundaries[at] < 0 || boundaries[at] > layout.rows) {
      refuse({entry(at), ", but must be from 0 to ", layout.rows, ", the row count of ", tensor});
    }
    if (!layout.lengths.given() && at > 0 && boundaries[at] < boundaries[at - 1]) {
      refuse({entry(at), " and ", entry(at - 1), ", but the entries must not decrease"});
    }
  }
}

bool indices_are_checked(Device device) {
  if (device.kind == DeviceKind::cpu) return true;
  const char* setting = std::getenv("FOVEAL_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

void check_indices(const Problem& problem, Pass pass, void* stream) {
  const rules::Sequences& sequences = problem.sequences;
  HostCopies copies(problem.device.index, stream);
  const auto on_host = [&](const auto& indices, auto... extent) {
    return problem.device.kind == DeviceKind::cpu ? indices
                                                  : copies.of(indices, sequences.batch_size, extent...);
  };

  const rules::Layout query_layout = on_host(sequences.queries);
  const LayoutCheck queries("q", query_layout, sequences.batch_size);
  queries.check_ranges(query_coverage(problem));
  queries.check_order("query sequences");

  const rules::Layout key_layout = on_host(sequences.keys);
  const LayoutCheck keys("k", key_layout, sequences.batch_size);
  keys.check_ranges(key_coverage(problem));
  if (pass == Pass::backward) keys.check_order("for a backward, key sequences");
  if (!problem.pages.given()) return;

  rules::Sequences readable = sequences;
  readable.queries = query_layout;
  readable.keys = key_layout;
  readable.diagonals = on_host(sequences.diagonals);
  check_pages(on_host(problem.pages, key_layout.rows), readable, problem.band);
}

}  // namespace foveal::core
