#include "core/arguments.h"

#include <cstdint>
#include <string>

#include "core/dtypes.h"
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
    labels += join({separator, form[axis].label});
    sizes += join({separator, form[axis].size});
  }
  return join({"[", labels, "] = [", sizes, "]"});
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
    for (std::size_t axis = 0; axis < form.rank(); ++axis) {
      if (form[axis].size > 1 && tensor.strides[axis] == 0) {
        refuse({name, " overlaps itself: axis ", axis, " has size ", form[axis].size,
                " and stride 0, but every element of an output needs its own memory"});
      }
    }
    for (std::size_t other = 0; other < earlier; ++other) {
      if (starts_[other].address == tensor.data) {
        refuse({name, " shares memory with ", starts_[other].name, ", but an output needs its own"});
      }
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
    refuse({name, " has shape ", shape_of(tensor), ", but must have shape ", spell_out(form)});
  }
  if (tensor.device != device_) {
    refuse({name, " is on ", tensor.device, ", but must be on ", leader_, "'s device, ", device_});
  }
  if (is_empty(form)) return;
  if (tensor.data == nullptr) {
    refuse(
        {name, " has shape ", shape_of(tensor), " and a null pointer; only an empty tensor needs no data"});
  }
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    refuse({name, " starts in the middle of an element: the address of a ", tensor.dtype,
            " tensor must be a multiple of ", size_of(tensor.dtype)});
  }
  starts_.at(start_count_++) = {name, tensor.data};
}

}  // namespace foveal::core
