#include "core/problem.h"

#include <cstdint>
#include <cstdlib>
#include <numeric>

#include "core/checks/arguments.h"
#include "core/checks/block_mask.h"
#include "core/checks/broadcast.h"
#include "core/checks/dtypes.h"
#include "core/checks/sizes.h"
#include "core/options.h"
#include "core/text.h"

namespace foveal::core {
namespace {

void check_bias_dtype(const char* name, DType bias, DType q) {
  if (!is_fp8(q)) return check_is_like_q_or_float32(name, bias, q);
  if (bias != DType::bfloat16 && bias != DType::float32)
    refuse_dtype(name, bias, fmt::format("bfloat16 or float32, because q is {}", q));
}

void add_masks_and_biases(Problem& problem, const Options& options, const Sizes& sizes,
                          Arguments& arguments) {
  if (const auto& columns = options.mask.columns) {
    problem.mask.columns = make_column_mask(*columns, problem.sequences.origin, sizes, arguments);
  }
  if (const auto& dense = options.mask.dense) {
    check_is("mask", dense->dtype, DType::boolean);
    const InputBroadcast flags = make_broadcast("mask", *dense, sizes, arguments);
    problem.mask.dense = {static_cast<const unsigned char*>(flags.data), flags.strides};
    problem.dense_mask_shape = flags.shape;
  }
  if (const auto& named = options.mask.key_indices)
    problem.key_indices = make_key_indices(*named, sizes, arguments);
  if (const auto& function = options.mask.function)
    problem.mask_function = bind(*function, Role::mask, problem.device);
  if (const auto& blocks = options.mask.blocks) add_block_mask(problem, *blocks, sizes, arguments);
  if (const auto& function = options.score.function)
    problem.score_function = bind(*function, Role::score, problem.device);
  for (std::size_t index = 0; index < problem.bias.size(); ++index) {
    if (const auto& bias = options.score.bias[index]) {
      const char* name = bias_name(index, options.score.bias[1].has_value());
      check_bias_dtype(name, bias->dtype, problem.q.dtype);
      problem.bias[index] = make_broadcast(name, *bias, sizes, arguments);
    }
  }
}

void check_input_dtypes(DType q, DType k, DType v) {
  if (q != DType::float8_e4m3 && q != DType::float16 && q != DType::bfloat16 && q != DType::float32)
    refuse_dtype("q", q, "float16, bfloat16 or float32, or float8_e4m3 with k and v");
  if (is_fp8(q) || !is_fp8(k)) {
    check_is_like("k", k, "q", q);
    check_is_like("v", v, "q", q);
    return;
  }
  check_is_like("v", v, "k", k);
  if (q == DType::float32)
    refuse_dtype("q", q, fmt::format("float16 or bfloat16, because k and v are {}", k));
}

rules::QueryScales make_query_scales(const TensorView& scale, const Problem& problem, const Sizes& sizes,
                                     Arguments& arguments) {
  if (!is_fp8(problem.q.dtype))
    refuse("q_scale is given, but q has dtype {}; only float8_e4m3 queries take a scale", problem.q.dtype);
  if (scale.rank <= 2) {
    return {.by_head = make_cache_scale("q_scale", scale, sizes, arguments),
            .group_size = greater(problem.group_size(), 1)};
  }
  check_is("q_scale", scale.dtype, DType::float32);
  const InputRows rows = arguments.input("q_scale", scale, sizes.query_scales());
  return {.by_token = static_cast<const float*>(rows.data), .strides = rows.strides};
}

void add_cache(Problem& problem, const Options& options, const Sizes& sizes, Arguments& arguments) {
  if (const auto& table = options.sequences.page_table; table && sizes.pool) {
    problem.pages = make_page_table(*table, *sizes.pool, sizes, arguments);
  }
  const auto add_scale = [&](const char* name, const std::optional<TensorView>& scale,
                             rules::HeadValues& by_head, InputRows& by_token) {
    if (!scale) return;
    if (!is_fp8(problem.k.dtype)) {
      refuse("{} is given, but k and v have dtype {}; only float8_e4m3 and float8_e5m2 ones take scales",
             name, problem.k.dtype);
    }
    if (scale->rank <= 2) {
      by_head = make_cache_scale(name, *scale, sizes, arguments);
      return;
    }
    check_is(name, scale->dtype, DType::float32);
    by_token = arguments.input(name, *scale, sizes.token_scales());
    problem.features = problem.features | Features::token_scales;
  };
  add_scale("k_scale", options.cache_scales.k, problem.k_scale, problem.k_token_scales);
  add_scale("v_scale", options.cache_scales.v, problem.v_scale, problem.v_token_scales);
}

void add_mixed_keys(Problem& problem, const MixedKeys<TensorView>& keys, const Sizes& sizes,
                    Arguments& arguments) {
  if (!problem.has(Features::key_indices)) refuse("mixed_keys is given without key_indices, which it needs");
  check_is_floating("q", problem.q.dtype);
  check_is_like("k", problem.k.dtype, "q", problem.q.dtype);
  check_is("mixed_keys[0]", keys.narrow.dtype, DType::float8_e4m3);
  if (keys.scales.dtype != DType::uint8) check_is("mixed_keys[1]", keys.scales.dtype, DType::float32);
  check_is_like("mixed_keys[2]", keys.tail.dtype, "q", problem.q.dtype);
  const Side& rows = sizes.pool ? *sizes.pool : sizes.keys;
  const std::size_t last = rows.batch.rank() + 2;
  const int narrow = read_size("mixed_keys[0]", keys.narrow, last, "width", 1, sizes.head_size - 1);
  const int scales = read_size("mixed_keys[1]", keys.scales, last, "width", 1, narrow);
  if (narrow % scales != 0 || sizes.value_size > sizes.head_size) {
    refuse("mixed_keys has {} scales for {} channels, which they must divide, and Dv must be at most D",
           scales, narrow);
  }
  problem.mixed_keys = {
      arguments.input("mixed_keys[0]", keys.narrow, rows.vectors("narrow", narrow)),
      arguments.input("mixed_keys[1]", keys.scales, rows.vectors("scales", scales)),
      arguments.input("mixed_keys[2]", keys.tail, rows.vectors("D - narrow", sizes.head_size - narrow))};
  problem.narrow_size = narrow;
  problem.scaled_run = narrow / scales;
  problem.features = problem.features | Features::mixed_keys;
}

bool has_largest_score(const TensorView& stats) { return stats.rank > 0 && stats.shape[stats.rank - 1] == 3; }

/// Looks at no gradient, so a caller need not allocate one as large as a cache only to be refused.
void check_has_backward(const BackwardTensors& tensors, const Options& options) {
  if (is_fp8(tensors.q.dtype)) {
    refuse("q has dtype {}, but fp8 queries have no backward; train with 16-bit q, k and v", tensors.q.dtype);
  }
  if (options.sequences.page_table) {
    refuse("page_table is given, but a paged cache has no backward; gather its pages into k and v first");
  }
  if (is_fp8(tensors.k.dtype)) {
    refuse("k has dtype {}, but an fp8 cache has no backward; convert k and v to q's dtype first",
           tensors.k.dtype);
  }
}

/// Comes after the masks and biases, which bound a packed or paged sequence.
void add_lengths(Problem& problem, const SequenceOptions& hints, const Sizes& sizes) {
  rules::Layout& queries = problem.sequences.queries;
  rules::Layout& keys = problem.sequences.keys;
  if (sizes.queries.packed()) queries.longest = query_coverage(problem).rows;
  if (sizes.keys_have_any_length()) {
    const Coverage coverage = key_coverage(problem);
    keys.longest = coverage.rows;
    if (!keys.ragged() && keys.longest < keys.rows) {
      refuse(
          "{} covers {} rows of k, but without seqlens_k must cover all {} that page_table gives a sequence",
          coverage.name, coverage.rows, keys.rows);
    }
  }
  problem.likely_queries = likely_length("max_seqlen_q", hints.max_seqlen_q, queries);
  problem.likely_keys = likely_length("max_seqlen_k", hints.max_seqlen_k, keys);
}

/// What the two passes share.
template <class Tensors>
Problem make_shared_part(const Tensors& tensors, const Options& options, const rules::Origin& origin,
                         const Sizes& sizes, Arguments& arguments) {
  const TensorView& q = tensors.q;
  check_input_dtypes(q.dtype, tensors.k.dtype, tensors.v.dtype);
  Problem problem{
      .device = q.device,
      .backend = choose_backend(options.backend, q.device),
      .features = features_of(options) | features_of(sizes, q.dtype, tensors.k.dtype),
      .query_heads = static_cast<int>(sizes.queries.heads.size),
      .key_heads = static_cast<int>(sizes.keys.heads.size),
      .head_size = sizes.head_size,
      .value_size = sizes.value_size,
      .sequences = make_sequences(options, origin, sizes, arguments),
      .mask = {.band = make_band(options.mask)},
      .score = make_score_terms(options, sizes, arguments),
      .sinks = options.score.sinks ? make_sinks(*options.score.sinks, sizes, arguments) : rules::HeadValues{},
      .dropout = make_dropout(options.dropout, origin, arguments),
      .allow_tf32 = options.allow_tf32,
      .q = arguments.input("q", q, sizes.q()),
      .k = arguments.input("k", tensors.k, sizes.k()),
      .v = arguments.input("v", tensors.v, sizes.v())};
  if (options.q_scale) problem.q_scales = make_query_scales(*options.q_scale, problem, sizes, arguments);
  add_cache(problem, options, sizes, arguments);
  add_masks_and_biases(problem, options, sizes, arguments);
  add_lengths(problem, options.sequences, sizes);
  return problem;
}

/// Kernels move a residual in place, since no caller has a reason to lay it out oddly.
template <class Memory>
void check_residual(const BasicRows<Memory>& residual, DType out) {
  check_is("residual", residual.dtype, DType::uint8);
  if (out == DType::float32) refuse("residual is given, but out has dtype float32 and so has none");
  const rules::Strides& strides = residual.strides;
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(residual.data));
  const i64 offsets = address | strides.outer | strides.inner | strides.row | strides.head;
  if (strides.channel != 1 || offsets % rules::kResidualAlignment != 0) {
    refuse("residual has rows that are not contiguous or do not start on {} bytes; give a contiguous tensor",
           rules::kResidualAlignment);
  }
}

void add_score_gradients(BackwardProblem& problem, const BackwardTensors& tensors, const ScoreOptions& score,
                         const Sizes& sizes, Arguments& arguments) {
  for (std::size_t index = 0; index < problem.grad_bias.size(); ++index) {
    const auto& gradient = tensors.grad_bias[index];
    if (!gradient) continue;
    const char* name = index == 0 ? "grad_bias[0]" : "grad_bias[1]";
    const auto& bias = score.bias[index];
    if (!bias) refuse("{} is given, but there is no bias[{}] to differentiate", name, index);
    check_is_like_q_or_float32(name, gradient->dtype, problem.q.dtype);
    problem.grad_bias[index] = make_broadcast_gradient(name, *gradient, *bias, sizes, arguments);
  }
  if (const auto& gradient = tensors.grad_sinks) {
    if (!score.sinks) refuse("grad_sinks is given, but there are no sinks to differentiate");
    check_is("grad_sinks", gradient->dtype, DType::float32);
    const OutputRows rows = arguments.output("grad_sinks", *gradient, Form{} + sizes.queries.heads);
    problem.grad_sinks = {.given = true,
                          .data = rows.data,
                          .shape = {.heads = problem.query_heads},
                          .strides = {.head = rows.strides.head}};
  }
  check_gradients(tensors.grad_captured, problem.score_function.get(), problem.device);
  problem.grad_captured = tensors.grad_captured;
}

}  // namespace

rules::BroadcastShape stored_shape(const InputBroadcast& tensor) {
  const auto stored = [](int size, i64 stride) { return stride == 0 ? lesser(size, 1) : size; };
  const auto& [outer, inner, heads, queries, keys] = tensor.shape;
  const rules::BroadcastStrides& strides = tensor.strides;
  return {stored(outer, strides.outer), stored(inner, strides.inner), stored(heads, strides.head),
          stored(queries, strides.query), stored(keys, strides.key)};
}

bool rows_overlap(const InputBroadcast& tensor) {
  const i64 query = std::abs(tensor.strides.query);
  const i64 key = std::abs(tensor.strides.key);
  return query != 0 && key != 0 && greater(query, key) < lesser(tensor.shape.queries, tensor.shape.keys);
}

int Problem::heads_alike() const {
  if (mask.dense.strides.head != 0 ||
      (mask_function != nullptr && mask_function->program.reads_any(kReadsHead)))
    return 1;
  int alike = query_heads / greater(mask.columns.heads, 1);
  if (has(Features::block_lists)) alike = std::gcd(alike, int{mask.block_lists.grid.heads_alike});
  if (has(Features::block_classes)) alike = std::gcd(alike, int{mask.block_classes.grid.heads_alike});
  return alike;
}

ForwardProblem make_problem(const ForwardTensors& tensors, const Options& options,
                            const PrivateOptions& private_options) {
  const Sizes sizes =
      read_sizes(tensors.q, tensors.k, tensors.v, options.sequences, private_options.two_batch_axes);
  Arguments arguments(tensors.q.device);
  ForwardProblem problem{make_shared_part(tensors, options, private_options.origin, sizes, arguments)};
  if (const auto& keys = private_options.mixed_keys) add_mixed_keys(problem, *keys, sizes, arguments);

  if (problem.has(Features::fp8_queries)) {
    check_is_floating("out", tensors.out.dtype);
  } else {
    check_is_like_q_or_float32("out", tensors.out.dtype, tensors.q.dtype);
  }
  problem.out = arguments.output("out", tensors.out, sizes.out());
  if (tensors.lse) {
    check_is("lse", tensors.lse->dtype, DType::float32);
    problem.lse = arguments.output("lse", *tensors.lse, sizes.lse());
  }
  if (tensors.stats) {
    check_is("stats", tensors.stats->dtype, DType::float32);
    const bool with_largest = has_largest_score(tensors.stats->read_only());
    problem.stats = arguments.output("stats", *tensors.stats, sizes.stats(with_largest));
    if (with_largest) problem.features = problem.features | Features::largest_score;
  }
  if (tensors.residual) {
    problem.residual = arguments.output("residual", *tensors.residual, sizes.residual());
    check_residual(problem.residual, problem.out.dtype);
  }
  return problem;
}

BackwardProblem make_problem(const BackwardTensors& tensors, const Options& options,
                             const PrivateOptions& private_options) {
  check_has_backward(tensors, options);
  if (private_options.mixed_keys) refuse("mixed_keys is given, but such a cache has no backward");
  const Sizes sizes =
      read_sizes(tensors.q, tensors.k, tensors.v, options.sequences, private_options.two_batch_axes);
  Arguments arguments(tensors.q.device);
  BackwardProblem problem{make_shared_part(tensors, options, private_options.origin, sizes, arguments)};
  problem.may_sum_grad_v = private_options.may_sum_grad_v;

  check_is_like_q_or_float32("out", tensors.out.dtype, tensors.q.dtype);
  problem.out = arguments.input("out", tensors.out, sizes.out());
  if (tensors.residual) {
    problem.residual = arguments.input("residual", *tensors.residual, sizes.residual());
    check_residual(problem.residual, problem.out.dtype);
  }
  check_is_like_q_or_float32("grad_out", tensors.grad_out.dtype, tensors.q.dtype);
  problem.grad_out = arguments.input("grad_out", tensors.grad_out, sizes.out());

  if (tensors.lse.has_value() == tensors.stats.has_value()) {
    refuse("the backward needs exactly one of lse and stats, but got {}", tensors.lse ? "both" : "neither");
  }
  const auto per_row = [&](const char* name, const std::optional<TensorView>& tensor, const Form& form) {
    if (!tensor) return InputRows{};
    check_is(name, tensor->dtype, DType::float32);
    return arguments.input(name, *tensor, form);
  };
  problem.lse = per_row("lse", tensors.lse, sizes.lse());
  problem.stats =
      per_row("stats", tensors.stats, sizes.stats(tensors.stats && has_largest_score(*tensors.stats)));
  problem.grad_lse = per_row("grad_lse", tensors.grad_lse, sizes.lse());

  check_is_like_q_or_float32("grad_q", tensors.grad_q.dtype, tensors.q.dtype);
  check_is_like("grad_k", tensors.grad_k.dtype, "grad_q", tensors.grad_q.dtype);
  check_is_like("grad_v", tensors.grad_v.dtype, "grad_q", tensors.grad_q.dtype);
  problem.grad_q = arguments.output("grad_q", tensors.grad_q, sizes.q());
  problem.grad_k = arguments.output("grad_k", tensors.grad_k, sizes.k());
  problem.grad_v = arguments.output("grad_v", tensors.grad_v, sizes.v());
  add_score_gradients(problem, tensors, options.score, sizes, arguments);
  return problem;
}

}  // namespace foveal::core
