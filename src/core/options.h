// Checks the options of a call and restates them in the terms of rules/.
#pragma once

#include <cstdint>
#include <optional>

#include "core/arguments.h"
#include "core/problem.h"
#include "core/sizes.h"

namespace foveal::core {

rules::Sequences make_sequences(const Options& options, const rules::Origin& origin, const Sizes& sizes,
                                Arguments& arguments);

rules::PageTable make_page_table(const TensorView& table, const Side& pool, const Sizes& sizes,
                                 Arguments& arguments);

/// k_scale or v_scale, for a cache of `cache_dtype`.
rules::HeadValues make_cache_scale(const char* name, const TensorView& scale, DType cache_dtype,
                                   const Sizes& sizes, Arguments& arguments);

rules::Band make_band(const MaskOptions& mask);

rules::ScoreTerms make_score_terms(const Options& options, const Sizes& sizes, Arguments& arguments);

/// `tensor` has shape [Hq].
rules::HeadValues make_sinks(const TensorView& tensor, const Sizes& sizes, Arguments& arguments);

rules::DropoutTerms make_dropout(const DropoutOptions& dropout, const rules::Origin& origin,
                                 Arguments& arguments);

/// The length to choose tiles for, given the hint `name` and the layout of its side.
int likely_length(const char* name, std::optional<std::int64_t> hint, const rules::Layout& layout);

}  // namespace foveal::core
