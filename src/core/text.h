// Wording for errors and explanations. Nothing here runs on the way to a successful call.
#pragma once

#include <concepts>
#include <initializer_list>
#include <string>

#include "foveal/tensor.h"

namespace foveal::core {

/// One piece of a sentence. It converts implicitly, so that a sentence reads as a braced list.
class Phrase {
 public:
  Phrase(const char* text);
  Phrase(std::string text);
  Phrase(DType dtype);
  Phrase(Device device);
  Phrase(float number);
  template <std::integral Number>
  Phrase(Number number) : Phrase(decimal(static_cast<long long>(number))) {}

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  static std::string decimal(long long number);

  std::string text_;
};

std::string join(std::initializer_list<Phrase> phrases);

/// Such as "[2, 128, 8, 64]".
std::string shape_of(const TensorView& tensor);

/// Throws std::invalid_argument.
[[noreturn, gnu::cold]] void refuse(std::initializer_list<Phrase> phrases);

/// Throws DTypeError, saying what `name` is and what it must be.
[[noreturn, gnu::cold]] void refuse_dtype(const char* name, DType dtype,
                                          std::initializer_list<Phrase> wanted);

}  // namespace foveal::core
