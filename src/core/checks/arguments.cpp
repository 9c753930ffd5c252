#include "core/checks/arguments.h"

#include <string>

#include "core/checks/dtypes.h"
#include "core/checks/memory.h"
#include "core/text.h"

namespace foveal::core {
namespace {

bool has_form(const TensorView& tensor, const Form& form) {
  if (tensor.rank != form.rank()) return false;
  for (std::size_t axis = 0; axis < form.rank(); ++axis) {
    if (tensor.shape[axis] != form[axis].size) return false;
  }
  return true;
}

bool is_empty(const Form& form) {
  for (std::size_t axis = 0; axis < form.rank(); ++axis) {
    if (form[axis].size == 0) return true;
  }
  return false;
}

/// Such as "[B, Sk, Hk, D] = [2, 128, 8, 64]".
std::string spell_out(const Form& form) {
  std::string labels;
  std::string sizes;
  for (std::size_t axis = 0; axis < form.rank(); ++axis) {
    const char* separator = axis == 0 ? "" : ", ";
    labels += fmt::format("{}{}", separator, form[axis].label);
    sizes += fmt::format("{}{}", separator, form[axis].size);
  }
  return fmt::format("[{}] = [{}]", labels, sizes);
}

/// The stride of an axis of size 1 is arbitrary, and would make an ordinary layout look like an odd one.
rules::Strides strides_of(const TensorView& tensor, const Form& form) {
  rules::Strides strides{.channel = 1};
  for (std::size_t axis = 0; axis < form.rank(); ++axis) {
    if (form[axis].size > 1) strides.*form[axis].stride = tensor.strides[axis];
  }
  return strides;
}

}  // namespace

InputRows Arguments::input(const char* name, const TensorView& tensor, const Form& form) {
  check(name, tensor, form);
  return {.data = tensor.data, .dtype = tensor.dtype, .strides = strides_of(tensor, form)};
}

OutputRows Arguments::output(const char* name, const MutableTensorView& tensor, const Form& form) {
  const std::size_t earlier = start_count_;
  const InputRows rows = input(name, tensor.read_only(), form);
  if (!is_empty(form)) {
    check_is_not_broadcast(name, tensor);
    for (std::size_t other = 0; other < earlier; ++other) {
      check_is_apart(name, tensor, starts_[other].name, starts_[other].address);
    }
  }
  return {.data = tensor.data, .dtype = rows.dtype, .strides = rows.strides};
}

rules::IndexArray Arguments::indices(const char* name, const TensorView& tensor, const Axis& axis) {
  check_is_index(name, tensor.dtype);
  check(name, tensor, Form{} + axis);
  return {.data = tensor.data, .stride = tensor.strides[0], .is_int64 = tensor.dtype == DType::int64};
}

void Arguments::check(const char* name, const TensorView& tensor, const Form& form) {
  if (!has_form(tensor, form)) {
    refuse("{} has shape {}, but must have shape {}", name, shape_of(tensor), spell_out(form));
  }
  check_device(name, tensor, leader_, device_);
  if (is_empty(form)) return;
  check_address(name, tensor);
  check_element_count(name, tensor);
  starts_.at(start_count_++) = {name, tensor.data};
}

}  // namespace foveal::core
