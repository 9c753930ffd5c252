#include "core/checks/sizes.h"

#include <limits>

#include "core/problem.h"
#include "core/text.h"

namespace foveal::core {
namespace {

using rules::Strides;

/// What one side's sizes are called in messages.
struct Labels {
  const char* cu_seqlens;
  const char* rows;
  const char* packed_rows;
  const char* heads;
};

constexpr Labels kQueryLabels{"cu_seqlens_q", "Sq", "total_q", "Hq"};
constexpr Labels kKeyLabels{"cu_seqlens_k", "Sk", "total_k", "Hk"};

void check_rank(const char* name, const TensorView& tensor, const Labels& labels, const char* channels,
                bool packed, bool two_batch_axes) {
  if (packed && two_batch_axes) {
    refuse("{} packs all sequences along one axis, so it cannot go with two_batch_axes", labels.cu_seqlens);
  }
  const std::size_t batch_axes = two_batch_axes ? 2 : 1;
  if (tensor.rank == (packed ? 3 : batch_axes + 3)) return;
  const std::string tail = fmt::format("{}, {}]", labels.heads, channels);
  const std::string if_packed = fmt::format("[{}, {} with {}", labels.packed_rows, tail, labels.cu_seqlens);
  const std::string if_padded =
      fmt::format("{}{}, {}", two_batch_axes ? "[B, N, " : "[B, ", labels.rows, tail);
  refuse("{} has shape {}, but must have {} axes: {}", name, shape_of(tensor), packed ? 3 : batch_axes + 3,
         packed ? if_packed : fmt::format("{} (or {})", if_padded, if_packed));
}

int read_head_size(const char* name, const TensorView& tensor) {
  return read_size(name, tensor, tensor.rank - 1, "head size", 1, kMaxHeadSize);
}

Form read_batch(const TensorView& q, const SequenceOptions& sequences, bool two_batch_axes) {
  if (const auto& boundaries = sequences.cu_seqlens_q) {
    if (boundaries->rank != 1 || boundaries->shape[0] == 0) {
      refuse("cu_seqlens_q has shape {}, but must have shape [B + 1]", shape_of(*boundaries));
    }
    return Form{} + Axis{"B", read_size("cu_seqlens_q", *boundaries, 0, "length", 1) - 1, &Strides::outer};
  }
  const Form outer = Form{} + Axis{"B", read_size("q", q, 0, "batch size"), &Strides::outer};
  return two_batch_axes ? outer + Axis{"N", read_size("q", q, 1, "second batch size"), &Strides::inner}
                        : outer;
}

Side read_side(const char* name, const TensorView& tensor, const Labels& labels, bool packed,
               const Form& batch) {
  const int rows = read_size(name, tensor, tensor.rank - 3, "row count");
  if (packed && batch[0].size == 0 && rows != 0) {
    refuse("{} has room for no sequence, so {} must have no rows, but it has {}", labels.cu_seqlens, name,
           rows);
  }
  return {.batch = packed ? Form{} : batch,
          .rows = {packed ? labels.packed_rows : labels.rows, rows, &Strides::row},
          .heads = {labels.heads, read_size(name, tensor, tensor.rank - 2, "head count"), &Strides::head}};
}

Side read_pool(const TensorView& k, const TensorView& v, const SequenceOptions& sequences,
               bool two_batch_axes) {
  if (sequences.cu_seqlens_k) {
    refuse("page_table and cu_seqlens_k both say where the keys live; give only one, with seqlens_k");
  }
  if (two_batch_axes) refuse("page_table has one batch axis, so it cannot go with two_batch_axes");
  for (const TensorView* tensor : {&k, &v}) {
    if (tensor->rank == 4) continue;
    refuse("{} has shape {}, but with page_table must have 4 axes: [n_pages, page_size, Hk, {}",
           tensor == &k ? "k" : "v", shape_of(*tensor), tensor == &k ? "D]" : "Dv]");
  }
  const int pages = read_size("k", k, 0, "page count", 0, std::numeric_limits<int>::max());
  return {.batch = Form{} + Axis{"n_pages", pages, &Strides::outer},
          .rows = {"page_size", read_size("k", k, 1, "page size", 1), &Strides::row},
          .heads = {"Hk", read_size("k", k, 2, "head count"), &Strides::head}};
}

Side read_paged_side(const TensorView& table, const Side& pool, const Form& batch) {
  if (table.rank != 2 || table.shape[1] < 0) {
    refuse("page_table has shape {}, but must have shape [B, pages]", shape_of(table));
  }
  const i64 rows = lesser<i64>(table.shape[1], rules::kMaxRows) * pool.rows.size;
  return {
      .batch = batch, .rows = {"Sk", lesser<i64>(rows, rules::kMaxRows), &Strides::row}, .heads = pool.heads};
}

void check_heads(i64 query_heads, i64 key_heads, i64 batch_size) {
  if (key_heads == 0 ? query_heads != 0 : query_heads % key_heads != 0) {
    refuse("q has {} heads, which must be a multiple of the {} heads of k", query_heads, key_heads);
  }
  constexpr i64 kLimit = std::numeric_limits<int>::max();
  const i64 heads = greater(query_heads, key_heads);
  if (batch_size > kLimit / greater<i64>(heads, 1)) {
    refuse(
        "q and k hold {} sequences of {} heads, but one call takes at most {} heads over all sequences; "
        "split the batch",
        batch_size, heads, kLimit);
  }
}

}  // namespace

int read_size(const char* name, const TensorView& tensor, std::size_t axis, const char* what, int least,
              int most) {
  const i64 size = tensor.shape[axis];
  if (size < least || size > most) {
    refuse("{} has shape {}, but its {} must be from {} to {}", name, shape_of(tensor), what, least, most);
  }
  return static_cast<int>(size);
}

Sizes read_sizes(const TensorView& q, const TensorView& k, const TensorView& v,
                 const SequenceOptions& sequences, bool two_batch_axes) {
  const bool packed_queries = sequences.cu_seqlens_q.has_value();
  const bool packed_keys = sequences.cu_seqlens_k.has_value();
  check_rank("q", q, kQueryLabels, "D", packed_queries, two_batch_axes);
  std::optional<Side> pool;
  if (sequences.page_table) {
    pool = read_pool(k, v, sequences, two_batch_axes);
  } else {
    check_rank("k", k, kKeyLabels, "D", packed_keys, two_batch_axes);
    check_rank("v", v, kKeyLabels, "Dv", packed_keys, two_batch_axes);
  }

  const Form batch = read_batch(q, sequences, two_batch_axes);
  const i64 inner_size = two_batch_axes ? batch[1].size : 1;
  const i64 batch_size = batch[0].size * inner_size;
  const Side queries = read_side("q", q, kQueryLabels, packed_queries, batch);
  const Side keys = sequences.page_table ? read_paged_side(*sequences.page_table, *pool, batch)
                                         : read_side("k", k, kKeyLabels, packed_keys, batch);
  check_heads(queries.heads.size, keys.heads.size, batch_size);
  return {.batch_size = static_cast<int>(batch_size),
          .inner_size = greater(static_cast<int>(inner_size), 1),
          .batch = batch,
          .queries = queries,
          .keys = keys,
          .pool = pool,
          .head_size = read_head_size("q", q),
          .value_size = read_head_size("v", v)};
}

}  // namespace foveal::core
