// Recomputes probabilities in the backward pass from each query's terms.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// This thread's element `slot` of values that are in the order of QueryTerms::position.
FOVEAL_DEVICE float column_value(const float* values, int slot) {
  const auto four = reinterpret_cast<const Vector<float, 4>*>(values)[slot / 4 * 4 + lane_in_quad()];
  return four.values[slot % 4];
}

/// The terms of the queries that are a transposed tile's columns, read from shared memory as they are needed.
template <int kQueries>
class ColumnTerms {
 public:
  /// The tile begins at query `first`, a multiple of 16.
  FOVEAL_DEVICE explicit ColumnTerms(const QueryTerms<kQueries>& terms, int first = 0)
      : terms_(terms), first_(first), any_huge_(terms.any_huge()) {}

  [[nodiscard]] FOVEAL_DEVICE bool any_huge() const { return any_huge_; }
  [[nodiscard]] FOVEAL_DEVICE float scaled_lse(int /*half*/, int slot) const {
    return column_value(terms_.scaled_lse + first_, slot);
  }
  [[nodiscard]] FOVEAL_DEVICE float delta(int /*half*/, int slot) const {
    return column_value(terms_.delta + first_, slot);
  }
  [[nodiscard]] FOVEAL_DEVICE float row_max(int /*half*/, int slot) const {
    return column_value(terms_.row_max + first_, slot);
  }

 private:
  const QueryTerms<kQueries>& terms_;
  int first_;
  bool any_huge_;
};

/// The terms of the two queries that are a thread's rows, kept in registers.
template <int kQueries>
class RowTerms {
 public:
  RowTerms() = default;

  FOVEAL_DEVICE RowTerms(const Attention& attention, const BackwardWorkspace& workspace,
                         const rules::Sequence& sequence, int head, int row) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) read(half, attention, workspace, sequence, head, row + 8 * half);
  }

  /// A query past the end keeps the terms of padding.
  FOVEAL_DEVICE void read(int half, const Attention& attention, const BackwardWorkspace& workspace,
                          const rules::Sequence& sequence, int head, int query) {
    if (query >= sequence.queries.length) return;
    const auto& terms = workspace.query_terms<kQueries>(
        BackwardWorkspace::record<kQueries>(attention, sequence, head, query));
    set(half, terms.of(query % kQueries));
  }

  FOVEAL_DEVICE void set(int half, const OneQueryTerms& terms) {
    scaled_lse_[half] = terms.scaled_lse;
    delta_[half] = terms.delta;
    row_max_[half] = terms.row_max;
  }

  [[nodiscard]] FOVEAL_DEVICE OneQueryTerms of(int half) const {
    return {scaled_lse_[half], delta_[half], row_max_[half]};
  }

  /// Leaves the warp's strip of terms in the workspace, for the dK/dV kernels. All lanes take part.
  FOVEAL_DEVICE void share(const Attention& attention, const BackwardWorkspace& workspace,
                           const rules::Sequence& sequence, int head, u32 row) const {
    const bool huge = any_huge();
    if (row >= round_up(sequence.queries.length, kQueries)) return;
    auto& terms =
        workspace.query_terms<kQueries>(BackwardWorkspace::record<kQueries>(attention, sequence, head, row));
    const int strip = row % kQueries / kWarpRows;
    // Each strip writes its own byte of the flags, and the first also clears those that no strip has.
    const int byte = ptx::lane();
    if (byte == strip ||
        (strip == 0 && byte >= kQueries / kWarpRows && byte < int{sizeof(terms.huge_strips)}))
      reinterpret_cast<bool*>(terms.huge_strips)[byte] = huge && byte == strip;
    if (lane_in_quad() != 0) return;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) terms.set(row % kQueries + 8 * half, of(half));
  }

  [[nodiscard]] FOVEAL_DEVICE bool any_huge() const {
    return ptx::any_lane(row_max_[0] != 0 || row_max_[1] != 0);
  }
  [[nodiscard]] FOVEAL_DEVICE float scaled_lse(int half, int /*slot*/) const { return scaled_lse_[half]; }
  [[nodiscard]] FOVEAL_DEVICE float delta(int half, int /*slot*/) const { return delta_[half]; }
  [[nodiscard]] FOVEAL_DEVICE float row_max(int half, int /*slot*/) const { return row_max_[half]; }

 private:
  float scaled_lse_[2] = {ptx::infinity(), ptx::infinity()};
  float delta_[2] = {};
  float row_max_[2] = {};
};

/// The sink's P; 0 without sinks. It is rounded as the scaled LSE was, so it is exactly 1 in a row with no
/// keys.
FOVEAL_DEVICE float sink_probability(const Attention& attention, int head, const OneQueryTerms& terms) {
  const float sink = attention.sinks.given() ? attention.sinks.at(0, head) : -ptx::infinity();
  return ptx::exp2(ptx::rounded_product(sink - terms.row_max, kLog2E) - terms.scaled_lse);
}

/// S - m. One unit in the last place of a huge score is enough to overflow, so P is capped at about 1.
template <class Terms>
FOVEAL_DEVICE float excess(float score, const Terms& terms, int half, int slot) {
  return lesser(score - terms.row_max(half, slot), terms.scaled_lse(half, slot) * kLn2 + 0x1p-11F);
}

/// S -= m, in the rows whose m is huge. The terms of the other rows have 0 for it.
template <int kColumns, class Terms>
FOVEAL_DEVICE void subtract_row_max(Accumulator<kColumns>& logits, LogitUnit unit, const Terms& terms) {
  // The host's reciprocal makes this rare path longer, and a select in place of the `if` spills.
  const float per_unit = ptx::reciprocal(unit.value);
  logits.for_each([&](float& logit, int half, int slot) {
    if (terms.row_max(half, slot) == 0) return;
    logit = excess(ptx::rounded_product(logit, unit.value), terms, half, slot) * per_unit;
  });
}

/// P = exp(S - LSE) = exp2(S * log2(e) - scaled_lse)
template <int kColumns, class Terms>
FOVEAL_DEVICE void exponentiate(Accumulator<kColumns>& logits, LogitUnit unit, const Terms& terms) {
  logits.for_each([&](float& logit, int half, int slot) {
    logit = ptx::exp2(logit * unit.times_log2e - terms.scaled_lse(half, slot));
  });
}

/// Turns logits into probabilities in place, in kStrips tiles that have the same terms. One branch serves
/// all, so that the next product can overlap every exponential.
template <int kStrips = 1, int kColumns, class Terms>
FOVEAL_DEVICE void make_probabilities(Accumulator<kColumns>* logits, LogitUnit unit, const Terms& terms) {
  if (terms.any_huge()) {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) subtract_row_max(logits[strip], unit, terms);
  }
  FOVEAL_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) exponentiate(logits[strip], unit, terms);
}

}  // namespace foveal
