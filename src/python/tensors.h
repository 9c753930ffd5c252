// Views of a framework's tensors, taken through DLPack.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "foveal/tensor.h"

namespace foveal::python {

namespace nb = nanobind;

/// Lets tensors of exactly this type skip `to_capsule`, through the type's DLPack C exchange table, unless
/// their method named `is_special` returns true. The type must live as long as the process.
void read_directly(nb::handle type, const char* is_special);

/// Keeps the memory behind its views alive, and must itself be destroyed with the GIL held.
class Tensors {
 public:
  /// `to_capsule(value, name)` returns a DLPack capsule, or raises an error that names the argument.
  explicit Tensors(nb::handle to_capsule) : to_capsule_(to_capsule) { owners_.reserve(16); }

  MutableTensorView output(nb::handle value, const char* name);
  TensorView input(nb::handle value, const char* name) { return output(value, name).read_only(); }

  std::optional<MutableTensorView> optional_output(nb::handle value, const char* name) {
    return value.is_none() ? std::nullopt : std::optional(output(value, name));
  }
  std::optional<TensorView> optional_input(nb::handle value, const char* name) {
    return value.is_none() ? std::nullopt : std::optional(input(value, name));
  }

  /// The aligned part of a contiguous vector of bytes, which must be on `device`.
  std::span<std::byte> workspace(nb::handle value, Device device);

 private:
  DLTensor borrow(nb::handle value, const char* name);

  nb::handle to_capsule_;
  std::vector<nb::object> owners_;
};

}  // namespace foveal::python
