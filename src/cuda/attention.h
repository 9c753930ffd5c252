// A problem in the two forms that kernels take it: what is compiled in, and what is passed at launch.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/problem.h"
#include "cuda/kernel_config.h"
#include "cuda/launch_plan.h"
#include "kernels/params.h"

namespace foveal::cuda {

/// The side of which a block owns one tile while it streams the other.
enum class Owner : std::uint8_t { queries, keys };

struct TileShape {
  Owner owner = Owner::queries;
  int queries = 0;
  int keys = 0;

  [[nodiscard]] int owned_rows() const { return owner == Owner::keys ? keys : queries; }
  [[nodiscard]] int streamed_rows() const { return owner == Owner::keys ? queries : keys; }
};

/// Kernels are compiled for head sizes in steps of 16; their loads fill the difference with zeros.
constexpr int compiled_size(int head_size) { return round_up(head_size, 16); }

/// One row of a tile in shared memory, which holds whole panels of 128 bytes.
inline int shared_row_bytes(int columns, DType dtype) {
  return round_up(columns * static_cast<int>(core::size_of(dtype)), 128);
}

/// Whether tiles inside the band may be hidden too.
inline bool is_sparse(const core::Problem& problem) {
  return problem.column_mask.given() || problem.dense_mask.given;
}

inline bool has_bias(const core::Problem& problem) { return problem.bias[0].given || problem.bias[1].given; }

/// Whether the scale can be applied last, by a multiplication that the softmax needs anyway.
bool folds_scale(const core::Problem& problem);

template <class Memory>
Grid grid_of(const core::BasicGrid<Memory>& grid) {
  return {const_cast<void*>(grid.data), grid.strides};
}

/// The shape of what is in memory: 1 along an axis that was expanded with stride 0.
rules::GridShape stored_shape(const core::InputGrid& grid);

/// Without mask tables.
Attention attention_of(const core::Problem& problem);

/// The members that TileWalk needs.
KernelConfig mask_config(const core::Problem& problem, const TileShape& shape);

/// What one kernel does with a bias, apart from adding it.
struct BiasUse {
  /// The kernel brings it through shared memory.
  bool staged = false;
  /// Given if the kernel adds up its gradient.
  std::optional<rules::GridShape> sums{};
};

/// Adds the members that TileRules needs besides.
void add_score_config(KernelConfig& config, const core::Problem& problem, const std::array<BiasUse, 2>& uses);

}  // namespace foveal::cuda
