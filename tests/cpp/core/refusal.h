// Asserts that a call is refused, and how.
#pragma once

#include <gtest/gtest.h>

#include <exception>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <typeinfo>

namespace foveal::core {

/// The exception must be exactly `Error`, since DTypeError and its base reach Python as different types.
template <class Error = std::invalid_argument>
testing::AssertionResult refuses(const std::function<void()>& call, std::string_view words) {
  try {
    call();
  } catch (const std::exception& error) {
    if (typeid(error) == typeid(Error) &&
        std::string_view(error.what()).find(words) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "threw " << typeid(error).name() << ": " << error.what();
  }
  return testing::AssertionFailure() << "was accepted";
}

}  // namespace foveal::core
