#include "core/options.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <variant>
#include <vector>

#include "core/checks/dtypes.h"
#include "core/text.h"

namespace foveal::core {
namespace {

using Member = Option::Member;

// clang-format off
constexpr auto kOptions = [] {
  using enum Features;
  return std::to_array<Option>({
    {"scale",           none,            [](Options& o) -> Member { return &o.scale; }},
    {"causal",          band,            [](Options& o) -> Member { return &o.mask.causal; }},
    {"window",          band,            [](Options& o) -> Member { return &o.mask.window; }},
    {"align",           none,            [](Options& o) -> Member { return &o.mask.align; }},
    {"cu_seqlens_q",    ragged,          [](Options& o) -> Member { return &o.sequences.cu_seqlens_q; }},
    {"cu_seqlens_k",    ragged,          [](Options& o) -> Member { return &o.sequences.cu_seqlens_k; }},
    {"max_seqlen_q",    none,            [](Options& o) -> Member { return &o.sequences.max_seqlen_q; }},
    {"max_seqlen_k",    none,            [](Options& o) -> Member { return &o.sequences.max_seqlen_k; }},
    {"page_table",      pages,           [](Options& o) -> Member { return &o.sequences.page_table; }},
    {"starts_k",        ragged,          [](Options& o) -> Member { return &o.sequences.starts_k; }},
    {"seqlens_q",       ragged,          [](Options& o) -> Member { return &o.sequences.seqlens_q; }},
    {"seqlens_k",       ragged,          [](Options& o) -> Member { return &o.sequences.seqlens_k; }},
    {"column_mask",     column_mask,     [](Options& o) -> Member { return &o.mask.columns; }},
    {"mask",            dense_mask,      [](Options& o) -> Member { return &o.mask.dense; }},
    {"key_indices",     key_indices,     [](Options& o) -> Member { return &o.mask.key_indices; }},
    {"mask_mod",        mask_function,   [](Options& o) -> Member { return &o.mask.function; }},
    {"block_mask",      none,            [](Options& o) -> Member { return &o.mask.blocks; }},
    {"softcap",         softcap,         [](Options& o) -> Member { return &o.score.softcap; }},
    {"alibi_slopes",    alibi,           [](Options& o) -> Member { return &o.score.alibi_slopes; }},
    {"alibi_distance",  sqrt_distance,   [](Options& o) -> Member { return &o.score.alibi_distance; }},
    {"bias",            bias,            [](Options& o) -> Member { return &o.score.bias.front(); }},
    {"bias[1]",         bias,            [](Options& o) -> Member { return &o.score.bias.back(); }},
    {"sinks",           sinks,           [](Options& o) -> Member { return &o.score.sinks; }},
    {"score_mod",       score_function,  [](Options& o) -> Member { return &o.score.function; }},
    {"q_scale",         fp8_queries,     [](Options& o) -> Member { return &o.q_scale; }},
    {"k_scale",         fp8_cache,       [](Options& o) -> Member { return &o.cache_scales.k; }},
    {"v_scale",         fp8_cache,       [](Options& o) -> Member { return &o.cache_scales.v; }},
    {"dropout_p",       dropout,         [](Options& o) -> Member { return &o.dropout.probability; }},
    {"rng_state",       none,            [](Options& o) -> Member { return &o.dropout.rng_state; }},
    {"deterministic",   deterministic,   [](Options& o) -> Member { return &o.deterministic; }},
    {"batch_invariant", batch_invariant, [](Options& o) -> Member { return &o.batch_invariant; }},
    {"allow_tf32",      none,            [](Options& o) -> Member { return &o.allow_tf32; }},
    {"backend",         none,            [](Options& o) -> Member { return &o.backend; }},
  });
}();
// clang-format on

struct IsGiven {
  template <class T>
  bool operator()(const std::optional<T>* value) const {
    return value->has_value();
  }
  template <std::equality_comparable T>
    requires std::is_scalar_v<T>
  bool operator()(const T* value) const {
    return *value != T{};
  }
  bool operator()(const Window* window) const { return window->left || window->right; }
  bool operator()(const Alignment* /*align*/) const { return true; }
};

void check_origin(const rules::Origin& origin, bool bottom_right) {
  for (const int position : {origin.batch, origin.head, origin.query, origin.key}) {
    if (position < 0 || position > rules::kMaxRows) {
      refuse("origin holds {}, but its entries must be from 0 to {}", position, rules::kMaxRows);
    }
  }
  if (bottom_right && (origin.query != 0 || origin.key != 0)) {
    refuse(
        "align is bottom_right, which needs the whole lengths, but origin starts at query {} and key {}; "
        "pass top_left or the diagonal itself",
        origin.query, origin.key);
  }
}

i64 window_limit(const char* side, std::optional<std::int64_t> limit) {
  if (!limit) return rules::Band::kUnlimited;
  if (*limit < 0) {
    refuse("window has a {} side of {}, but a side must be at least 0, or none for no limit", side, *limit);
  }
  return lesser<i64>(*limit, rules::Band::kUnlimited);
}

float read_scale(std::optional<float> scale, int head_size) {
  if (!scale) return static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)));
  if (!std::isfinite(*scale)) refuse("scale is {} in float32, but must be finite", *scale);
  return *scale;
}

float read_softcap(std::optional<float> softcap, float scale) {
  if (!softcap) return 0;
  // Beyond this, a score over the cap can be subnormal, and would be flushed to 0.
  constexpr float kLargest = 1e30F;
  if (std::isnan(*softcap) || *softcap <= 0 || *softcap > kLargest) {
    refuse("softcap is {} in float32, but must be positive and finite, at most {}, or none for no cap",
           *softcap, kLargest);
  }
  if (scale != 0 && !std::isnormal(scale / *softcap)) {
    refuse("softcap is {} and scale is {}, but scale / softcap must fit in float32", *softcap, scale);
  }
  return *softcap;
}

rules::HeadValues head_values(const char* name, const TensorView& tensor, const Form& form,
                              Arguments& arguments) {
  check_is(name, tensor.dtype, DType::float32);
  const rules::Strides strides = arguments.input(name, tensor, form).strides;
  return {.data = static_cast<const float*>(tensor.data),
          .batch_stride = strides.outer,
          .head_stride = strides.head};
}

rules::HeadValues read_slopes(const TensorView& slopes, const Sizes& sizes, Arguments& arguments) {
  const Axis& heads = sizes.queries.heads;
  if (slopes.rank != 1 && slopes.rank != 2) {
    refuse("alibi_slopes has shape {}, but must have shape [Hq] = [{}] or [B, Hq] = [{}, {}]",
           shape_of(slopes), heads.size, sizes.batch_size, heads.size);
  }
  const Form batch = slopes.rank == 1 ? Form{} : Form{} + Axis{"B", sizes.batch_size, &rules::Strides::outer};
  return head_values("alibi_slopes", slopes, batch + heads, arguments);
}

}  // namespace

std::span<const Option> option_table() { return kOptions; }

Features features_of(const Options& options) {
  using enum Features;
  Features features = none;
  for (const Option& option : kOptions) {
    // The member is only read.
    if (std::visit(IsGiven{}, option.find(const_cast<Options&>(options))))
      features = features | option.feature;
  }
  if (options.mask.columns && options.mask.columns->ranks) features = features | query_ranks;
  return has_any(features, alibi) ? features : features - sqrt_distance;
}

Features features_of(const Sizes& sizes, DType query_dtype, DType key_dtype) {
  using enum Features;
  return (is_fp8(query_dtype) ? fp8_queries : none) | (is_fp8(key_dtype) ? fp8_cache : none) |
         (sizes.queries.heads.size > sizes.keys.heads.size ? gqa : none) |
         (sizes.batch.rank() == 2 ? two_batch_axes : none);
}

std::string names_of(Features features) {
  using enum Features;
  std::vector<std::string_view> names;
  const auto take = [&](std::string_view name, Features feature) {
    if (has_any(features, feature)) names.push_back(name);
    features = features - feature;
  };
  take("ragged sequences", ragged), take("causal or window", band), take("an fp8 cache", fp8_cache);
  take("fp8 queries", fp8_queries), take("GQA", gqa), take("two batch axes", two_batch_axes);
  take("column_mask.ranks", query_ranks), take("scales for each token", token_scales);
  take("a cache of mixed dtypes", mixed_keys), take("return_max", largest_score);
  take("block_mask", block_lists | block_classes | token_blocks);
  for (const Option& option : kOptions) take(option.name, option.feature);
  return fmt::format("{}", fmt::join(names, ", "));
}

Backend choose_backend(Backend requested, Device device) {
  const bool on_cpu = device.kind == DeviceKind::cpu;
  if (requested != Backend::automatic && (requested == Backend::cpu) != on_cpu) {
    refuse("the backend asked for is {}, but q is on {}, which needs {}", requested, device,
           on_cpu ? "cpu" : "sm80 or sm90");
  }
  return on_cpu ? Backend::cpu : requested;
}

rules::Sequences make_sequences(const Options& options, const rules::Origin& origin, const Sizes& sizes,
                                Arguments& arguments) {
  const Axis per_sequence{"B", sizes.batch_size};
  const Axis per_boundary{"B + 1", per_sequence.size + 1};
  const auto indices = [&](const char* name, const std::optional<TensorView>& tensor, const Axis& axis) {
    return tensor ? arguments.indices(name, *tensor, axis) : rules::IndexArray{};
  };

  const SequenceOptions& given = options.sequences;
  rules::Sequences sequences{
      .batch_size = sizes.batch_size,
      .inner_size = sizes.inner_size,
      .queries = {.boundaries = indices("cu_seqlens_q", given.cu_seqlens_q, per_boundary),
                  .lengths = indices("seqlens_q", given.seqlens_q, per_sequence),
                  .rows = static_cast<int>(sizes.queries.rows.size)},
      .keys = {.boundaries = indices("cu_seqlens_k", given.cu_seqlens_k, per_boundary),
               .starts = indices("starts_k", given.starts_k, per_sequence),
               .lengths = indices("seqlens_k", given.seqlens_k, per_sequence),
               .rows = static_cast<int>(sizes.keys.rows.size)},
      .bottom_right = false,
      .origin = origin};

  const Alignment& align = options.mask.align;
  if (const auto* corner = std::get_if<Corner>(&align)) {
    sequences.bottom_right = *corner == Corner::bottom_right;
  } else if (const auto* diagonal = std::get_if<std::int64_t>(&align)) {
    sequences.diagonal = *diagonal;
  } else {
    sequences.diagonals = arguments.indices("align", std::get<TensorView>(align), per_sequence);
  }
  check_origin(origin, sequences.bottom_right);
  return sequences;
}

rules::PageTable make_page_table(const TensorView& table, const Side& pool, const Sizes& sizes,
                                 Arguments& arguments) {
  check_is_index("page_table", table.dtype);
  const Form form = sizes.batch + Axis{"pages", table.shape[1], &rules::Strides::row};
  const rules::Strides strides = arguments.input("page_table", table, form).strides;
  return {.page_size = static_cast<int>(pool.rows.size),
          .pool_pages = static_cast<int>(pool.batch[0].size),
          .entries = {.data = table.data, .is_int64 = table.dtype == DType::int64},
          .batch_stride = strides.outer,
          .entry_stride = strides.row};
}

rules::KeyIndices make_key_indices(const TensorView& tensor, const Sizes& sizes, Arguments& arguments) {
  check_is_index("key_indices", tensor.dtype);
  const Form rows = sizes.queries.batch + sizes.queries.rows;
  if (tensor.rank != rows.rank() + 2) {
    refuse("key_indices has shape {}, but must have shape {}", shape_of(tensor),
           sizes.queries.packed() ? "[total_q, Hk or 1, n]" : "[B, Sq, Hk or 1, n]");
  }
  const int count = read_size("key_indices", tensor, tensor.rank - 1, "count of entries");
  const i64 heads = tensor.shape[tensor.rank - 2] == 1 ? 1 : sizes.keys.heads.size;
  const Form form =
      rows + Axis{"Hk or 1", heads, &rules::Strides::head} + Axis{"n", count, &rules::Strides::channel};
  return {.entries = {.data = tensor.data, .is_int64 = tensor.dtype == DType::int64},
          .strides = arguments.input("key_indices", tensor, form).strides,
          .count = count};
}

rules::HeadValues make_cache_scale(const char* name, const TensorView& scale, const Sizes& sizes,
                                   Arguments& arguments) {
  const Form full = Form{} + Axis{"B", sizes.batch_size, &rules::Strides::outer} + sizes.keys.heads;
  bool broadcasts = scale.rank <= full.rank();
  Form form;
  for (std::size_t at = 0; broadcasts && at < scale.rank; ++at) {
    const Axis& axis = full[full.rank() - scale.rank + at];
    broadcasts = scale.shape[at] == 1 || scale.shape[at] == axis.size;
    form = form + Axis{axis.label, scale.shape[at], axis.stride};
  }
  if (!broadcasts) {
    refuse(
        "{} has shape {}, but must broadcast to [B, Hk] = [{}, {}], or have the shape of {} with a last "
        "axis of 1",
        name, shape_of(scale), full[0].size, full[1].size, name[0]);
  }
  return head_values(name, scale, form, arguments);
}

rules::Band make_band(const MaskOptions& mask) {
  rules::Band band{.left = window_limit("left", mask.window.left),
                   .right = window_limit("right", mask.window.right)};
  if (mask.causal) band.right = 0;
  return band;
}

rules::ScoreTerms make_score_terms(const Options& options, const Sizes& sizes, Arguments& arguments) {
  const ScoreOptions& score = options.score;
  rules::ScoreTerms terms{.scale = read_scale(options.scale, sizes.head_size)};
  terms.softcap = read_softcap(score.softcap, terms.scale);
  if (score.alibi_slopes) terms.slopes = read_slopes(*score.alibi_slopes, sizes, arguments);
  return terms;
}

rules::HeadValues make_sinks(const TensorView& tensor, const Sizes& sizes, Arguments& arguments) {
  return head_values("sinks", tensor, Form{} + sizes.queries.heads, arguments);
}

rules::DropoutTerms make_dropout(const DropoutOptions& dropout, const rules::Origin& origin,
                                 Arguments& arguments) {
  const float probability = dropout.probability;
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    refuse("dropout_p is {}, but must be from 0 to 1", probability);
  }
  rules::DropoutTerms terms{.threshold = rules::DropoutTerms::threshold_for(probability)};
  if (dropout.rng_state) {
    check_is("rng_state", dropout.rng_state->dtype, DType::int64);
    terms.state = arguments.indices("rng_state", *dropout.rng_state, {"2", 2});
  }
  if (!terms.given()) return {};
  if (!dropout.rng_state) {
    refuse("dropout_p is {}, which needs an rng_state: int64 (seed, offset) on q's device", probability);
  }
  constexpr int kBlock = 16;
  if (origin.query % kBlock != 0 || origin.key % kBlock != 0) {
    refuse("origin starts at query {} and key {}, but with dropout both must be multiples of {}",
           origin.query, origin.key, kBlock);
  }
  return terms;
}

int likely_length(const char* name, std::optional<std::int64_t> hint, const rules::Layout& layout) {
  const int rows = lesser(layout.rows, layout.longest);
  if (!hint) return rows;
  if (*hint < 0) refuse("{} is {}, but must be at least 0", name, *hint);
  // A hint of 0 may be too small like any other, and must not read as "no work".
  return static_cast<int>(lesser<i64>(greater<i64>(*hint, 1), rows));
}

}  // namespace foveal::core
