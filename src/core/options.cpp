#include "core/options.h"

#include <cmath>
#include <string>
#include <variant>

#include "core/text.h"

namespace foveal::core {
namespace {

void check_origin(const rules::Origin& origin, bool bottom_right) {
  for (const int position : {origin.batch, origin.head, origin.query, origin.key}) {
    if (position < 0 || position > rules::kMaxRows) {
      refuse({"origin holds ", position, ", but its entries must be from 0 to ", rules::kMaxRows});
    }
  }
  if (bottom_right && (origin.query != 0 || origin.key != 0)) {
    refuse({"align is bottom_right, which needs the whole lengths, but origin starts at query ", origin.query,
            " and key ", origin.key, "; pass top_left or the diagonal itself"});
  }
}

i64 window_limit(const char* side, std::optional<std::int64_t> limit) {
  if (!limit) return rules::Band::kUnlimited;
  if (*limit < 0) {
    refuse({"window has a ", side, " side of ", *limit,
            ", but a side must be at least 0, or none for no limit"});
  }
  return lesser<i64>(*limit, rules::Band::kUnlimited);
}

}  // namespace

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

rules::Band make_band(const MaskOptions& mask) {
  rules::Band band{.left = window_limit("left", mask.window.left),
                   .right = window_limit("right", mask.window.right)};
  if (mask.causal) band.right = 0;
  return band;
}

rules::ScoreTerms make_score_terms(const Options& options, int head_size) {
  if (!options.scale) return {.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)))};
  if (!std::isfinite(*options.scale)) {
    refuse({"scale is ", std::to_string(*options.scale), " in float32, but must be finite"});
  }
  return {.scale = *options.scale};
}

int likely_length(const char* name, std::optional<std::int64_t> hint, int rows) {
  if (!hint) return rows;
  if (*hint < 0) refuse({name, " is ", *hint, ", but must be at least 0"});
  // A hint of 0 may be too small like any other, and must not read as "no work".
  return static_cast<int>(lesser<i64>(greater<i64>(*hint, 1), rows));
}

}  // namespace foveal::core
