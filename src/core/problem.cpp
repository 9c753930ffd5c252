#include "core/problem.h"

#include "core/arguments.h"
#include "core/backends.h"
#include "core/options.h"
#include "core/sizes.h"
#include "core/text.h"

namespace foveal::core {
namespace {

void check_is_floating(const char* name, DType dtype) {
  if (dtype != DType::float16 && dtype != DType::bfloat16 && dtype != DType::float32) {
    refuse_dtype(name, dtype, {"float16, bfloat16 or float32"});
  }
}

void check_is_like(const char* name, DType dtype, const char* model, DType model_dtype) {
  if (dtype != model_dtype) refuse_dtype(name, dtype, {model_dtype, " like ", model});
}

void check_is_float32(const char* name, DType dtype) {
  if (dtype != DType::float32) refuse_dtype(name, dtype, {"float32"});
}

void check_is_like_q_or_float32(const char* name, DType dtype, DType q_dtype) {
  if (q_dtype == DType::float32) check_is_like(name, dtype, "q", q_dtype);
  if (dtype != q_dtype && dtype != DType::float32)
    refuse_dtype(name, dtype, {q_dtype, " like q, or float32"});
}

/// What the two passes share.
template <class Tensors>
Problem make_shared_part(const Tensors& tensors, const Options& options, const rules::Origin& origin,
                         const Sizes& sizes, Arguments& arguments) {
  const TensorView& q = tensors.q;
  check_is_floating("q", q.dtype);
  check_is_like("k", tensors.k.dtype, "q", q.dtype);
  check_is_like("v", tensors.v.dtype, "q", q.dtype);
  const rules::Sequences sequences = make_sequences(options, origin, sizes, arguments);
  return {
      .device = q.device,
      .backend = choose_backend(options.backend, q.device, q.dtype),
      .query_heads = static_cast<int>(sizes.queries.heads.size),
      .key_heads = static_cast<int>(sizes.keys.heads.size),
      .head_size = sizes.head_size,
      .value_size = sizes.value_size,
      .sequences = sequences,
      .band = make_band(options.mask),
      .score = make_score_terms(options, sizes.head_size),
      .likely_queries = likely_length("max_seqlen_q", options.sequences.max_seqlen_q, sequences.queries.rows),
      .likely_keys = likely_length("max_seqlen_k", options.sequences.max_seqlen_k, sequences.keys.rows),
      .deterministic = options.deterministic,
      .q = arguments.input("q", q, sizes.q()),
      .k = arguments.input("k", tensors.k, sizes.k()),
      .v = arguments.input("v", tensors.v, sizes.v())};
}

}  // namespace

ForwardProblem make_problem(const ForwardTensors& tensors, const Options& options,
                            const PrivateOptions& private_options) {
  const Sizes sizes =
      read_sizes(tensors.q, tensors.k, tensors.v, options.sequences, private_options.two_batch_axes);
  Arguments arguments(tensors.q.device);
  ForwardProblem problem{make_shared_part(tensors, options, private_options.origin, sizes, arguments)};

  check_is_like_q_or_float32("out", tensors.out.dtype, tensors.q.dtype);
  problem.out = arguments.output("out", tensors.out, sizes.out());
  if (tensors.lse) {
    check_is_float32("lse", tensors.lse->dtype);
    problem.lse = arguments.output("lse", *tensors.lse, sizes.lse());
  }
  if (tensors.stats) {
    check_is_float32("stats", tensors.stats->dtype);
    problem.stats = arguments.output("stats", *tensors.stats, sizes.stats());
  }
  return problem;
}

BackwardProblem make_problem(const BackwardTensors& tensors, const Options& options,
                             const PrivateOptions& private_options) {
  const Sizes sizes =
      read_sizes(tensors.q, tensors.k, tensors.v, options.sequences, private_options.two_batch_axes);
  Arguments arguments(tensors.q.device);
  BackwardProblem problem{make_shared_part(tensors, options, private_options.origin, sizes, arguments)};

  check_is_like_q_or_float32("out", tensors.out.dtype, tensors.q.dtype);
  problem.out = arguments.input("out", tensors.out, sizes.out());
  check_is_like_q_or_float32("grad_out", tensors.grad_out.dtype, tensors.q.dtype);
  problem.grad_out = arguments.input("grad_out", tensors.grad_out, sizes.out());

  if (tensors.lse.has_value() == tensors.stats.has_value()) {
    refuse({"the backward needs exactly one of lse and stats, but got ", tensors.lse ? "both" : "neither"});
  }
  const auto per_row = [&](const char* name, const std::optional<TensorView>& tensor, const Form& form) {
    if (!tensor) return InputRows{};
    check_is_float32(name, tensor->dtype);
    return arguments.input(name, *tensor, form);
  };
  problem.lse = per_row("lse", tensors.lse, sizes.lse());
  problem.stats = per_row("stats", tensors.stats, sizes.stats());
  problem.grad_lse = per_row("grad_lse", tensors.grad_lse, sizes.lse());

  check_is_like_q_or_float32("grad_q", tensors.grad_q.dtype, tensors.q.dtype);
  check_is_like("grad_k", tensors.grad_k.dtype, "grad_q", tensors.grad_q.dtype);
  check_is_like("grad_v", tensors.grad_v.dtype, "grad_q", tensors.grad_q.dtype);
  problem.grad_q = arguments.output("grad_q", tensors.grad_q, sizes.q());
  problem.grad_k = arguments.output("grad_k", tensors.grad_k, sizes.k());
  problem.grad_v = arguments.output("grad_v", tensors.grad_v, sizes.v());
  return problem;
}

}  // namespace foveal::core
