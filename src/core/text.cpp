#include "core/text.h"

#include <array>
#include <charconv>
#include <utility>

#include "core/problem.h"

namespace foveal::core {

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::float32:
      return "float32";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
    case DType::boolean:
      return "bool";
    case DType::uint8:
      return "uint8";
    case DType::float8_e4m3:
      return "float8_e4m3";
  }
  return "unknown";
}

Phrase::Phrase(const char* text) : text_(text) {}

Phrase::Phrase(std::string text) : text_(std::move(text)) {}

Phrase::Phrase(DType dtype) : text_(name_of(dtype)) {}

Phrase::Phrase(Device device)
    : text_(device == Device{}
                ? "cpu"
                : (device.kind == DeviceKind::cpu ? "cpu:" : "cuda:") + decimal(device.index)) {}

Phrase::Phrase(float number) {
  std::array<char, 32> digits{};
  text_.assign(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
}

std::string Phrase::decimal(long long number) { return std::to_string(number); }

std::string join(std::initializer_list<Phrase> phrases) {
  std::string text;
  for (const Phrase& phrase : phrases) text += phrase.text();
  return text;
}

std::string shape_of(const TensorView& tensor) {
  std::string sizes;
  for (std::size_t axis = 0; axis < lesser(tensor.rank, kMaxRank); ++axis) {
    sizes += join({axis == 0 ? "" : ", ", tensor.shape[axis]});
  }
  return join({"[", sizes, "]"});
}

void refuse(std::initializer_list<Phrase> phrases) { throw std::invalid_argument(join(phrases)); }

void refuse_dtype(const char* name, DType dtype, std::initializer_list<Phrase> wanted) {
  throw DTypeError(join({name, " has dtype ", dtype, ", but must be ", join(wanted)}));
}

}  // namespace foveal::core
