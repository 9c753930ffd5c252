// Wording for errors and explanations. Nothing here runs on the way to a successful call.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "foveal/foveal.h"

namespace foveal::core {

/// "float16", "cuda:0", "sm90" and so on.
std::string name_of(DType dtype);
std::string name_of(Device device);
std::string name_of(Backend backend);

/// Such as "[2, 128, 8, 64]".
std::string shape_of(const TensorView& tensor);

/// Throws std::invalid_argument.
template <class... Arguments>
[[noreturn, gnu::cold]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw std::invalid_argument(fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Throws DTypeError, saying what `name` is and what it must be.
[[noreturn, gnu::cold]] void refuse_dtype(const char* name, DType dtype, std::string_view wanted);

template <class Named>
struct NameFormatter : fmt::formatter<std::string> {
  auto format(Named named, fmt::format_context& context) const {
    return fmt::formatter<std::string>::format(name_of(named), context);
  }
};

}  // namespace foveal::core

template <>
struct fmt::formatter<foveal::DType> : foveal::core::NameFormatter<foveal::DType> {};
template <>
struct fmt::formatter<foveal::Device> : foveal::core::NameFormatter<foveal::Device> {};
template <>
struct fmt::formatter<foveal::Backend> : foveal::core::NameFormatter<foveal::Backend> {};
