// One checked description of a call to merge.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "core/problem.h"
#include "foveal/merge.h"

namespace foveal::core {

struct MergeProblem {
  struct Part {
    InputRows out{};
    InputRows lse{};
  };

  Device device{};
  /// Packed rows are one batch entry.
  int batch_size = 0;
  int rows = 0;
  int heads = 0;
  int head_size = 0;
  int part_count = 0;
  std::array<Part, kMaxMergeParts> parts{};
  OutputRows out{};
  OutputRows lse{};
};

/// What messages call a part's tensors: "outs[3]" and "lses[3]".
struct PartNames {
  const char* out;
  const char* lse;
};

/// `index` is below kMaxMergeParts.
PartNames part_names(std::size_t index);

/// Checks shapes, dtypes and devices. Reads no tensor's contents.
MergeProblem make_problem(std::span<const MergePart> parts, const MutableTensorView& out,
                          const MutableTensorView& lse);

}  // namespace foveal::core
