// The table of options, and the checks that restate each in the terms of rules/.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "core/checks/arguments.h"
#include "core/checks/sizes.h"
#include "core/problem.h"

namespace foveal::core {

/// A row of the table. Bindings fill in `Options` through it, and a call's features follow from it.
struct Option {
  using Member =
      std::variant<bool*, float*, std::optional<float>*, std::optional<std::int64_t>*,
                   std::optional<TensorView>*, std::optional<ColumnMask>*, std::optional<BlockMask>*,
                   std::optional<Function>*, Window*, Alignment*, AlibiDistance*, Backend*>;

  /// As in Python and in errors.
  std::string_view name;
  /// What a call has if the option is not at its default. None if no kernel can get it wrong by not knowing
  /// it, or if its check adds the feature.
  Features feature;
  Member (*find)(Options& options);
};

std::span<const Option> option_table();

Features features_of(const Options& options);
/// The few that follow from the tensors.
Features features_of(const Sizes& sizes, DType query_dtype, DType key_dtype);

/// For people, such as "softcap, dropout_p".
std::string names_of(Features features);

/// Leaves the driver alone, so on a GPU this may still be `automatic`.
Backend choose_backend(Backend requested, Device device);

rules::Sequences make_sequences(const Options& options, const rules::Origin& origin, const Sizes& sizes,
                                Arguments& arguments);

rules::PageTable make_page_table(const TensorView& table, const Side& pool, const Sizes& sizes,
                                 Arguments& arguments);

rules::KeyIndices make_key_indices(const TensorView& tensor, const Sizes& sizes, Arguments& arguments);

/// q_scale, k_scale or v_scale, by sequence and head.
rules::HeadValues make_cache_scale(const char* name, const TensorView& scale, const Sizes& sizes,
                                   Arguments& arguments);

rules::Band make_band(const MaskOptions& mask);

rules::ScoreTerms make_score_terms(const Options& options, const Sizes& sizes, Arguments& arguments);

/// `tensor` has shape [Hq].
rules::HeadValues make_sinks(const TensorView& tensor, const Sizes& sizes, Arguments& arguments);

rules::DropoutTerms make_dropout(const DropoutOptions& dropout, const rules::Origin& origin,
                                 Arguments& arguments);

/// The length to choose tiles for, given the hint `name` and the layout of its side.
int likely_length(const char* name, std::optional<std::int64_t> hint, const rules::Layout& layout);

}  // namespace foveal::core
