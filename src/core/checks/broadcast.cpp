#include "core/checks/broadcast.h"

#include <string>

#include "core/checks/dtypes.h"
#include "core/text.h"

namespace foveal::core {
namespace {

using rules::Strides;

/// Packed and paged sequences have no common length, so a tensor over their scores brings its own.
bool takes_any_size(const Axis& axis, const Sizes& sizes) {
  if (axis.stride == &Strides::row) return sizes.queries.packed();
  return axis.stride == &Strides::channel && sizes.keys_have_any_length();
}

bool fits(i64 size, const Axis& axis, const Sizes& sizes) {
  return takes_any_size(axis, sizes) ? 0 <= size && size <= rules::kMaxRows : size == axis.size;
}

std::string spell_size(const Axis& axis, const Sizes& sizes) {
  return takes_any_size(axis, sizes) ? "at least the longest sequence" : fmt::format("{}", axis.size);
}

[[noreturn, gnu::cold]] void refuse_broadcast(const char* name, const TensorView& tensor,
                                              const Sizes& sizes) {
  const Form scores = sizes.scores();
  std::string labels;
  std::string numbers;
  for (std::size_t axis = 0; axis < scores.rank(); ++axis) {
    const char* separator = axis == 0 ? "" : ", ";
    labels += fmt::format("{}{}", separator, scores[axis].label);
    numbers += fmt::format("{}{}", separator, spell_size(scores[axis], sizes));
  }
  refuse("{} has shape {}, but must broadcast to [{}] = [{}]", name, shape_of(tensor), labels, numbers);
}

/// The last axes of the scores, with the tensor's own sizes.
Form broadcast_form(const char* name, const TensorView& tensor, const Sizes& sizes) {
  const Form scores = sizes.scores();
  if (tensor.rank > scores.rank()) refuse_broadcast(name, tensor, sizes);
  Form form;
  for (std::size_t at = 0; at < tensor.rank; ++at) {
    const Axis& axis = scores[scores.rank() - tensor.rank + at];
    const i64 size = tensor.shape[at];
    if (size != 1 && !fits(size, axis, sizes)) refuse_broadcast(name, tensor, sizes);
    form = form + Axis{axis.label, size, axis.stride};
  }
  return form;
}

template <class Memory>
BasicBroadcast<Memory> as_broadcast(const BasicRows<Memory>& rows, const Form& form) {
  const auto size = [&](i64 Strides::* stride) {
    for (std::size_t axis = 0; axis < form.rank(); ++axis) {
      if (form[axis].stride == stride) return static_cast<int>(form[axis].size);
    }
    return 1;
  };
  const Strides& strides = rows.strides;
  return {.given = true,
          .data = rows.data,
          .dtype = rows.dtype,
          .shape = {.outer = size(&Strides::outer),
                    .inner = size(&Strides::inner),
                    .heads = size(&Strides::head),
                    .queries = size(&Strides::row),
                    .keys = size(&Strides::channel)},
          .strides = {.outer = strides.outer,
                      .inner = strides.inner,
                      .head = strides.head,
                      .query = strides.row,
                      .key = size(&Strides::channel) > 1 ? strides.channel : 0}};
}

Form column_mask_form(const TensorView& hidden, const Sizes& sizes) {
  const Axis keys = sizes.score_keys();
  const i64 query_heads = sizes.queries.heads.size;
  const auto& shape = hidden.shape;
  const bool heads_divide =
      shape[1] == query_heads || (0 < shape[1] && shape[1] <= rules::kMaxRows && query_heads % shape[1] == 0);
  if (hidden.rank != 4 || (shape[0] != 1 && shape[0] != sizes.batch_size) || !heads_divide ||
      !fits(shape[2], keys, sizes) || shape[3] != 4) {
    refuse(
        "column_mask has shape {}, but must have shape [B or 1, Hm, Sk, 4] = [{} or 1, a divisor of {}, {}, "
        "4]",
        shape_of(hidden), sizes.batch_size, query_heads, spell_size(keys, sizes));
  }
  return Form{} + Axis{"B", shape[0], &Strides::outer} + Axis{"Hm", shape[1], &Strides::head} +
         Axis{"Sk", shape[2], &Strides::row} + Axis{"4", 4, &Strides::channel};
}

rules::QueryRanks make_ranks(const TensorView& ranks, const rules::Origin& origin, const Sizes& sizes,
                             Arguments& arguments) {
  constexpr const char* kName = "column_mask.ranks";
  check_is_index(kName, ranks.dtype);
  if (ranks.rank != 2 || (ranks.shape[0] != 1 && ranks.shape[0] != sizes.batch_size)) {
    refuse("{} has shape {}, but must have shape [B or 1, queries] = [{} or 1, any]", kName, shape_of(ranks),
           sizes.batch_size);
  }
  if (origin.query != 0)
    refuse("{} is given, but origin starts at query {}; ranks need all the queries", kName, origin.query);
  const int count = read_size(kName, ranks, 1, "query count");
  const Form form =
      Form{} + Axis{"B", ranks.shape[0], &Strides::outer} + Axis{"queries", count, &Strides::row};
  const Strides strides = arguments.input(kName, ranks, form).strides;
  return {.count = count,
          .values = {.data = ranks.data, .is_int64 = ranks.dtype == DType::int64},
          .batch_stride = strides.outer,
          .query_stride = strides.row};
}

Coverage broadcast_coverage(const Problem& problem, int rules::BroadcastShape::* axis) {
  Coverage least{"block_mask", problem.block_coverage.*axis};
  const auto include = [&](const char* name, const InputBroadcast& tensor) {
    const int rows = tensor.shape.*axis;
    if (rows != 1 && rows < least.rows) least = {name, rows};
  };
  include("mask", problem.dense_mask());
  for (std::size_t index = 0; index < problem.bias.size(); ++index) {
    include(bias_name(index, problem.bias[1].given), problem.bias[index]);
  }
  return least;
}

}  // namespace

InputBroadcast make_broadcast(const char* name, const TensorView& tensor, const Sizes& sizes,
                              Arguments& arguments) {
  const Form form = broadcast_form(name, tensor, sizes);
  return as_broadcast(arguments.input(name, tensor, form), form);
}

OutputBroadcast make_broadcast_gradient(const char* name, const MutableTensorView& tensor,
                                        const TensorView& model, const Sizes& sizes, Arguments& arguments) {
  const Form form = broadcast_form(name, model, sizes);
  return as_broadcast(arguments.output(name, tensor, form), form);
}

rules::ColumnMask make_column_mask(const ColumnMask& mask, const rules::Origin& origin, const Sizes& sizes,
                                   Arguments& arguments) {
  const TensorView& hidden = mask.hidden;
  check_is_index("column_mask", hidden.dtype);
  const Strides strides = arguments.input("column_mask", hidden, column_mask_form(hidden, sizes)).strides;
  const bool bottom_right = mask.align == Corner::bottom_right;
  if (bottom_right && (origin.query != 0 || origin.key != 0)) {
    refuse(
        "column_mask is aligned bottom_right, which needs the whole lengths, but origin starts at query {} "
        "and key {}; align it top_left",
        origin.query, origin.key);
  }
  return {.heads = static_cast<int>(hidden.shape[1]),
          .batches = static_cast<int>(hidden.shape[0]),
          .keys = static_cast<int>(hidden.shape[2]),
          .values = {.data = hidden.data, .is_int64 = hidden.dtype == DType::int64},
          .batch_stride = strides.outer,
          .head_stride = strides.head,
          .key_stride = strides.row,
          .bound_stride = strides.channel,
          .causal = mask.causal,
          .bottom_right = bottom_right,
          .ranks = mask.ranks ? make_ranks(*mask.ranks, origin, sizes, arguments) : rules::QueryRanks{}};
}

const char* bias_name(std::size_t index, bool has_second) {
  if (!has_second) return "bias";
  return index == 0 ? "bias[0]" : "bias[1]";
}

Coverage query_coverage(const Problem& problem) {
  return broadcast_coverage(problem, &rules::BroadcastShape::queries);
}

Coverage key_coverage(const Problem& problem) {
  const Coverage tensors = broadcast_coverage(problem, &rules::BroadcastShape::keys);
  const rules::ColumnMask& columns = problem.mask.columns;
  return columns.given() && columns.keys < tensors.rows ? Coverage{"column_mask", columns.keys} : tensors;
}

}  // namespace foveal::core
