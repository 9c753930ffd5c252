// What every Evoformer kernel reads: staged q, k and v, and the packed biases.
#pragma once

#include <array>
#include <optional>

#include "cuda/families/evoformer/packing.h"
#include "cuda/plan/backward/tensors.h"

namespace foveal::cuda::evoformer {

/// Empty if the biases are of other shapes.
std::optional<BiasRoles> bias_roles(const core::Problem& problem);

struct Operands {
  /// Adds the kernels that make them.
  Operands(LaunchPlan& plan, const core::Problem& problem, BiasRoles roles, const PackingOrder& order);

  DeviceTensor q;
  DeviceTensor k;
  DeviceTensor v;
  PackedBiases biases;
  DType pair_dtype;
  bool has_pair_bias;
  bool key_bias_first;
};

/// What the backward's two kernels have besides.
struct BackwardOperands {
  StagedBackward tensors;
  /// [sequences, heads, keys], if the key bias has a gradient.
  Address key_sums;
};

}  // namespace foveal::cuda::evoformer
