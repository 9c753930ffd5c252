// Joins the results of attention over disjoint sets of keys.
#pragma once

#include <cstddef>
#include <span>

#include "foveal/resources.h"
#include "foveal/tensor.h"

namespace foveal {

/// For more parts, merge groups of them into float32 results, then merge those.
inline constexpr std::size_t kMaxMergeParts = 16;

struct MergePart {
  /// [B,S,H,D] or [total,H,D], in the same floating-point dtype for all parts.
  TensorView out{};
  /// fp32 [B,H,S] or [H,total]. A row with -inf counts for nothing, whatever its `out` holds.
  TensorView lse{};
};

/// `out` and `lse` have the shapes of a part's; `out` may have any floating-point dtype. Needs no workspace.
void merge(std::span<const MergePart> parts, const MutableTensorView& out, const MutableTensorView& lse,
           const Resources& resources = {});

}  // namespace foveal
