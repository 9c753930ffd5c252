// Reads the sizes of a call off q, k, v, cu_seqlens_q and page_table, and holds them to their limits.
#pragma once

#include <optional>

#include "core/checks/form.h"
#include "foveal/foveal.h"
#include "rules/residual.h"

namespace foveal::core {

/// The axes that all tensors of the queries, or all of the keys, share.
struct Side {
  /// Has no axis if the rows are packed.
  Form batch{};
  Axis rows{};
  Axis heads{};

  [[nodiscard]] bool packed() const { return batch.rank() == 0; }

  [[nodiscard]] Form vectors(const char* label, int size) const {
    return batch + rows + heads + Axis{label, size, &rules::Strides::channel};
  }
};

struct Sizes {
  /// Counts over both batch axes.
  int batch_size = 0;
  int inner_size = 1;
  /// The batch axes, even if both sides are packed.
  Form batch{};
  Side queries{};
  /// If paged, its rows are all that a sequence's pages can hold.
  Side keys{};
  /// The axes of paged k and v, with pages for the batch.
  std::optional<Side> pool{};
  int head_size = 0;
  int value_size = 0;

  /// Whether k's shape says nothing of how long a sequence is.
  [[nodiscard]] bool keys_have_any_length() const { return keys.packed() || pool.has_value(); }

  // A gradient has the form of its tensor.
  [[nodiscard]] Form q() const { return queries.vectors("D", head_size); }
  [[nodiscard]] Form k() const { return (pool ? *pool : keys).vectors("D", head_size); }
  [[nodiscard]] Form v() const { return (pool ? *pool : keys).vectors("Dv", value_size); }
  [[nodiscard]] Form query_scales() const { return queries.vectors("1", 1); }
  [[nodiscard]] Form token_scales() const { return (pool ? *pool : keys).vectors("1", 1); }
  [[nodiscard]] Form out() const { return queries.vectors("Dv", value_size); }
  [[nodiscard]] Form residual() const {
    return queries.vectors("Dv rounded up to a multiple of 8",
                           round_up(value_size, rules::kResidualAlignment));
  }
  [[nodiscard]] Form lse() const { return queries.batch + queries.heads + queries.rows; }
  [[nodiscard]] Form stats(bool with_largest_score) const {
    return lse() + Axis{"2 or 3", with_largest_score ? 3 : 2, &rules::Strides::channel};
  }

  /// Queries take the place of rows, and keys that of channels.
  [[nodiscard]] Form scores() const {
    return batch + queries.heads + Axis{"Sq", queries.rows.size, &rules::Strides::row} + score_keys();
  }
  [[nodiscard]] Axis score_keys() const { return {"Sk", keys.rows.size, &rules::Strides::channel}; }
};

/// The size of one axis, which a refusal calls `what`.
int read_size(const char* name, const TensorView& tensor, std::size_t axis, const char* what, int least = 0,
              int most = rules::kMaxRows);

/// Takes each size from the first tensor that has it. Whether the others agree is left to `Arguments`.
Sizes read_sizes(const TensorView& q, const TensorView& k, const TensorView& v,
                 const SequenceOptions& sequences, bool two_batch_axes);

}  // namespace foveal::core
