#include "cuda/families/sm90/attention_kernel.h"

namespace foveal::cuda::sm90 {
namespace {

/// To TMA a bias is one more tensor, whose channels are keys.
DeviceTensor stage_bias(LaunchPlan& plan, const core::Problem& problem) {
  const std::optional<int> index = staged_bias(problem);
  if (!index) return {};
  const core::InputBroadcast& bias = problem.bias[*index];
  const rules::BroadcastShape shape = stored_shape(bias);
  const rules::BroadcastStrides& strides = bias.strides;
  const DeviceTensor tensor{
      .address = {.pointer = bias.data},
      .dtype = bias.dtype,
      .strides = {strides.outer, strides.inner, strides.query, strides.head, strides.key},
      .extent = {shape.outer * shape.inner, shape.inner, shape.queries, shape.heads},
      .width = shape.keys};
  return stage_input(plan, "bias", tensor, bias.dtype, Reader::tma);
}

}  // namespace

Inputs stage_inputs(LaunchPlan& plan, const core::Problem& problem, const DeviceTensor& q, bool gathered) {
  const auto [k, v] = gathered ? keys_and_values(problem) : stage_keys_and_values(plan, problem, Reader::tma);
  return {q, k, v, stage_bias(plan, problem), gathered};
}

KernelConfig AttentionKernel::config(const core::Problem& problem, DType result,
                                     const std::array<std::optional<rules::BroadcastShape>, 2>& bias_sums,
                                     int learned_tensors) const {
  KernelConfig config = mask_config(problem, tiling_);
  const std::optional<int> staged = tiling_.bias_stages > 0 ? staged_bias(problem) : std::nullopt;
  add_score_config(config, problem, {BiasUse{staged == 0, bias_sums[0]}, BiasUse{staged == 1, bias_sums[1]}},
                   learned_tensors);
  config.type("Element", tiling_.fp8_products ? problem.q.dtype : problem.element())
      .type("Result", result)
      .flag("kRegular", schedule_.schedule.regular.given())
      .flag("kListed", schedule_.entries.in_workspace)
      .number("kHeadSize", compiled_head_size(problem, tiling_))
      .number("kValueSize", compiled_size(problem.value_size))
      .number("kProducerWarps", tiling_.producer_warps)
      .number("kBoxKeys", box_keys_)
      .number("kOwnedStages", tiling_.owned_stages)
      .type("StagedElement", staged_bias_bytes(problem) == sizeof(float) ? DType::float32 : problem.element())
      .number("kBiasStages", tiling_.bias_stages);
  return config;
}

}  // namespace foveal::cuda::sm90
