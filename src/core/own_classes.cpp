#include "core/own_classes.h"

namespace foveal::core {

std::optional<OwnClasses> lay_out_classes(const Problem& problem, int block_queries, int block_keys) {
  if (!problem.has(Features::mask_function) ||
      problem.has(Features::block_lists | Features::block_classes | Features::key_indices))
    return std::nullopt;
  const rules::Sequences& sequences = problem.sequences;
  const Program& program = problem.mask_function->program;
  const bool packed = sequences.queries.packed();
  const bool by_sequence =
      sequences.ragged() || sequences.diagonals.given() || program.reads_any(kReadsBatch);
  const int heads = program.reads_any(kReadsHead) ? problem.query_heads : 1;
  const i64 of_head = ceil_div(sequences.keys.most_rows(), block_keys);
  const i64 of_row = of_head * heads;
  const i64 rows = packed ? 1 : ceil_div(sequences.queries.rows, block_queries);
  const i64 all_rows =
      (packed ? sequences.queries.rows / block_queries : 0) + rows * (by_sequence ? sequences.batch_size : 1);
  // Each sequence has room for all the keys, and tiny ones have no blocks to skip.
  constexpr i64 kFewBytes = 1 << 20;
  const bool are_tiny =
      sequences.keys.packed() && sequences.keys.rows < i64{rules::kCellRows} * sequences.batch_size;
  if (are_tiny && all_rows * of_row > kFewBytes) return std::nullopt;
  return OwnClasses{{.grid = {block_queries, block_keys, greater(problem.query_heads / greater(heads, 1), 1)},
                     .strides = {by_sequence ? rows * of_row : 0, of_head, of_row},
                     .key_stride = 1,
                     .packed = packed},
                    all_rows * of_row};
}

}  // namespace foveal::core
