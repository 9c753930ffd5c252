// Stores and restores what rounding takes off the output; see rules/residual.h.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/tensors/elements.h"
#include "rules/residual.h"

namespace foveal::cpu {

/// Calls `function` with the element type of a 16-bit output and its residual rule.
template <class Function>
[[gnu::always_inline]] inline void with_residual(DType out, Function function) {
  if (out == DType::float16) return function(Float16{}, rules::Float16Residual{});
  function(BFloat16{}, rules::BFloat16Residual{});
}

/// `exact` is a row of the output before it is rounded to `out`.
[[gnu::always_inline]] inline void store_residuals(DType out, std::span<const float> exact,
                                                   std::int8_t* row) {
  with_residual(out, [&]<class Element, class Residual>(Element, Residual) {
    for (std::int8_t* to = row; const float value : exact) {
      const float rounded = Element::widen(Element::narrow(value));
      *to++ = static_cast<std::int8_t>(Residual::of(std::bit_cast<u32>(value), std::bit_cast<u32>(rounded)));
    }
  });
}

/// `values` is a row of the output, widened from `out`. It becomes O / gain.
[[gnu::always_inline]] inline void add_residuals(DType out, std::span<float> values, const std::int8_t* row,
                                                 const rules::DropoutTerms& dropout) {
  with_residual(out, [&]<class Element, class Residual>(Element, Residual) {
    for (const std::int8_t* from = row; float& value : values)
      value = std::bit_cast<float>(Residual::restore(std::bit_cast<u32>(value), *from++));
    if (!dropout.given()) return;
    for (float& value : values) value = Residual::without_gain(value, dropout);
  });
}

}  // namespace foveal::cpu
