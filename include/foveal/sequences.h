// How a batch's sequences lie in its tensors.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/tensor.h"

namespace foveal {

/// Index tensors are int32 or int64, on q's device.
struct SequenceOptions {
  /// [B+1] starts; that side's tensors are then [total,H,D].
  std::optional<TensorView> cu_seqlens_q{};
  std::optional<TensorView> cu_seqlens_k{};
  /// Hints for the choice of tiles. Absent or too small, the answer is still right.
  std::optional<std::int64_t> max_seqlen_q{};
  std::optional<std::int64_t> max_seqlen_k{};
  /// [B] first key in use within each sequence (left padding).
  std::optional<TensorView> starts_k{};
  /// [B] rows in use from each start; the rest is padding.
  std::optional<TensorView> seqlens_q{};
  std::optional<TensorView> seqlens_k{};
  /// [B,pages]: each sequence's pages in order. k and v are then [n_pages,page_size,Hk,D]. Excludes
  /// cu_seqlens_k, and has no backward.
  std::optional<TensorView> page_table{};
};

}  // namespace foveal
