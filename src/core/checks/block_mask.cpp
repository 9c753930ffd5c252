#include "core/checks/block_mask.h"

#include "core/checks/dtypes.h"
#include "core/text.h"

namespace foveal::core {
namespace {

using rules::Strides;

void check_grid(const BlockGrid& grid, bool is_list) {
  const auto in_cells = [](i64 rows) {
    return rows > 0 && rows <= rules::kMaxRows && rows % rules::kCellRows == 0;
  };
  if (!in_cells(grid.block_keys) || !(in_cells(grid.block_queries) || (is_list && grid.block_queries == 1))) {
    refuse("block_mask has blocks of {} queries by {} keys, but both must be multiples of {}{}",
           grid.block_queries, grid.block_keys, rules::kCellRows, is_list ? ", or the queries 1" : "");
  }
  for (const std::optional<std::int64_t>& length : {grid.queries, grid.keys}) {
    if (length && (*length < 0 || *length > rules::kMaxRows))
      refuse("block_mask was made for a length of {}, which must be from 0 to {}", *length, rules::kMaxRows);
  }
}

/// One side of the scores, as the call has it and as the mask does.
struct MaskSide {
  const char* name;
  i64 block_rows;
  std::optional<std::int64_t> made_for;
  /// None if its sequences are packed or paged, and so have no common length.
  std::optional<i64> length;

  /// The most rows that a sequence may have, given the mask's blocks along this side, if it has that axis.
  [[nodiscard]] int coverage(std::optional<i64> blocks) const {
    if (made_for && length && *made_for != *length) {
      refuse("block_mask was made for {} {}, but the call has {}; make one of that size", *made_for, name,
             *length);
    }
    const std::optional<i64> rows = made_for ? std::optional<i64>(*made_for) : length;
    if (blocks && rows && *blocks != ceil_div(*rows, block_rows)) {
      refuse("block_mask has {} blocks of {} {}, but {} {} make {}", *blocks, block_rows, name, *rows, name,
             ceil_div(*rows, block_rows));
    }
    const i64 covered = rows ? *rows : blocks ? *blocks * block_rows : rules::kMaxRows;
    return static_cast<int>(lesser<i64>(covered, rules::kMaxRows));
  }
};

/// [B or 1, Hq or Hk or 1, query blocks], with the tensor's own sizes.
Form block_rows(const TensorView& tensor, const Problem& problem) {
  const auto& shape = tensor.shape;
  const int batch_size = problem.sequences.batch_size;
  if (tensor.rank != 4 || (shape[0] != 1 && shape[0] != batch_size) ||
      (shape[1] != 1 && shape[1] != problem.key_heads && shape[1] != problem.query_heads)) {
    refuse(
        "block_mask has shape {}, but must have 4 axes and begin with [B or 1, Hq or Hk or 1] = [{} or 1, {} "
        "or {} or 1]",
        shape_of(tensor), batch_size, problem.query_heads, problem.key_heads);
  }
  return Form{} + Axis{"B", shape[0], &Strides::outer} + Axis{"H", shape[1], &Strides::head} +
         Axis{"query blocks", read_size("block_mask", tensor, 2, "count of query blocks"), &Strides::row};
}

Form with_last_axis(const Form& rows, const TensorView& tensor, const char* label) {
  return rows + Axis{label, read_size("block_mask", tensor, 3, "last size"), &Strides::channel};
}

rules::BlockRowStrides row_strides(const Strides& strides) {
  return {strides.outer, strides.head, strides.row};
}

rules::BlockList make_list(const BlockList& list, const Form& rows, Arguments& arguments) {
  const auto read = [&](const char* name, const TensorView& tensor, const Form& form) {
    check_is_index(name, tensor.dtype);
    return std::pair(rules::IndexArray{.data = tensor.data, .is_int64 = tensor.dtype == DType::int64},
                     arguments.input(name, tensor, form).strides);
  };
  const auto [entries, strides] =
      read("block_mask's indices", list.indices, with_last_axis(rows, list.indices, "n"));
  rules::BlockList made{entries, row_strides(strides), strides.channel,
                        static_cast<int>(list.indices.shape[3])};
  if (list.counts) {
    const auto [counts, count_strides] = read("block_mask's counts", *list.counts, rows);
    made.counts = counts, made.count_strides = row_strides(count_strides);
  }
  return made;
}

/// Queries then share no keys, so the call becomes one with key_indices.
void name_keys_by_blocks(Problem& problem) {
  const rules::BlockLists& lists = problem.mask.block_lists;
  if (lists.grid.heads_alike % greater(problem.group_size(), 1) != 0 || lists.whole.slots > 0) {
    refuse(
        "block_mask has blocks of 1 query, so it must have one list for each key head, or one for all heads");
  }
  const i64 count = i64{lists.slots()} * lists.grid.keys;
  if (count > rules::kMaxRows)
    refuse("block_mask names {} keys for a query, but may name {}", count, rules::kMaxRows);
  problem.features = problem.features | Features::block_lists;
  if (problem.has(Features::key_indices)) return;
  problem.key_indices.count = static_cast<int>(count);
  problem.features =
      (problem.features - Features::block_lists) | Features::key_indices | Features::token_blocks;
}

rules::BlockGrid make_grid(const BlockGrid& grid, const Problem& problem, i64 heads) {
  return {static_cast<int>(grid.block_queries), static_cast<int>(grid.block_keys),
          greater(problem.query_heads / static_cast<int>(greater<i64>(heads, 1)), 1)};
}

rules::BlockClasses make_classes(const InputRows& table, const rules::BlockGrid& grid) {
  check_is("block_mask's classes", table.dtype, DType::uint8);
  return {grid, static_cast<unsigned char*>(const_cast<void*>(table.data)), row_strides(table.strides),
          table.strides.channel};
}

/// A table that all sequences or heads share has only the first one's blocks.
void check_covers_function(const Problem& problem, const TensorView& classes) {
  if (problem.mask_function == nullptr) return;
  const auto check = [&](unsigned input, const char* name, i64 made_for, int size, const char* what) {
    if (problem.mask_function->program.reads_any(input) && made_for != size) {
      refuse("block_mask's function reads {}, and was classified for {} {}, but the call has {}", name,
             made_for, what, size);
    }
  };
  check(kReadsBatch, "b", classes.shape[0], problem.sequences.batch_size, "sequences");
  check(kReadsHead, "h", classes.shape[1], problem.query_heads, "heads");
}

}  // namespace

void add_block_mask(Problem& problem, const BlockMask& mask, const Sizes& sizes, Arguments& arguments) {
  const TensorView* tensor = mask.list ? &mask.list->indices : mask.classes ? &*mask.classes : nullptr;
  if (tensor == nullptr || (mask.classes && (mask.list || mask.whole_list)))
    refuse("block_mask must have either a list or classes");
  check_grid(mask.grid, mask.list.has_value());
  const Form rows = block_rows(*tensor, problem);
  const Form form = with_last_axis(rows, *tensor, "key blocks");
  const rules::BlockGrid grid = make_grid(mask.grid, problem, rows[1].size);

  const auto unless = [](bool varies, i64 length) { return varies ? std::nullopt : std::optional(length); };
  const MaskSide queries{"queries", grid.queries, mask.grid.queries,
                         unless(sizes.queries.packed(), sizes.queries.rows.size)};
  const MaskSide keys{"keys", grid.keys, mask.grid.keys,
                      unless(sizes.keys_have_any_length(), sizes.keys.rows.size)};
  problem.block_coverage = {.queries = queries.coverage(rows[2].size),
                            .keys = keys.coverage(unless(mask.list.has_value(), form[3].size))};

  if (!mask.list) {
    problem.mask.block_classes = make_classes(arguments.input("block_mask's classes", *tensor, form), grid);
    problem.features = problem.features | Features::block_classes;
    return check_covers_function(problem, *tensor);
  }
  problem.mask.block_lists = {
      grid, make_list(*mask.list, rows, arguments),
      mask.whole_list ? make_list(*mask.whole_list, rows, arguments) : rules::BlockList{}};
  if (grid.queries == 1) return name_keys_by_blocks(problem);
  problem.features = problem.features | Features::block_lists;
}

ClassifyProblem make_problem(const Function& mask, const BlockGrid& grid, const MutableTensorView& classes) {
  check_grid(grid, false);
  if (!grid.queries || !grid.keys) refuse("the grid has no lengths, but classifying blocks needs both");
  const auto size = [&](std::size_t axis, const char* what) {
    return read_size("classes", classes.read_only(), axis, what);
  };
  if (classes.rank != 4) refuse("classes has shape {}, but must have 4 axes", shape_of(classes.read_only()));
  ClassifyProblem problem{{.device = classes.device,
                           .features = Features::mask_function,
                           .query_heads = size(1, "head count"),
                           .sequences = {.batch_size = size(0, "batch size"),
                                         .queries = {.rows = static_cast<int>(*grid.queries)},
                                         .keys = {.rows = static_cast<int>(*grid.keys)}},
                           .mask_function = bind(mask, Role::mask, classes.device, "classes")}};
  const Form form = Form{} + Axis{"B", classes.shape[0], &Strides::outer} +
                    Axis{"H", classes.shape[1], &Strides::head} +
                    Axis{"query blocks", ceil_div(*grid.queries, grid.block_queries), &Strides::row} +
                    Axis{"key blocks", ceil_div(*grid.keys, grid.block_keys), &Strides::channel};
  const OutputRows table = Arguments(classes.device).output("classes", classes, form);
  problem.classes =
      make_classes({table.data, table.dtype, table.strides}, make_grid(grid, problem, problem.query_heads));
  return problem;
}

}  // namespace foveal::core
