#include "core/functions/function.h"

#include <algorithm>

#include "core/checks/dtypes.h"
#include "core/checks/memory.h"

namespace foveal::core {
namespace {

void check_captured(const char* name, const TensorView& tensor, Device device, const char* leader) {
  if (tensor.rank > kMaxRank) refuse("{} has {} axes, but may have at most {}", name, tensor.rank, kMaxRank);
  if (is_fp8(tensor.dtype))
    refuse_dtype(name, tensor.dtype, "a bool, an integer or a float of 16 or 32 bits");
  check_device(name, tensor, leader, device);
  const std::span shape(tensor.shape.data(), tensor.rank);
  if (std::ranges::any_of(shape, [](i64 size) { return size < 0; }))
    refuse("{} has shape {}, but no size may be negative", name, shape_of(tensor));
  if (std::ranges::count(shape, 0) > 0) return;
  check_address(name, tensor);
  check_element_count(name, tensor);
}

bool is_contiguous(const MutableTensorView& tensor) {
  i64 stride = 1;
  for (std::size_t axis = tensor.rank; axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return element_count(tensor) == 0;
  }
  return true;
}

}  // namespace

SharedFunction bind(const Function& function, Role role, Device device, const char* leader) {
  if (function.tensors.size() > kMaxCapturedTensors) {
    refuse("{} captures {} tensors, but may capture at most {}", name_of(role), function.tensors.size(),
           kMaxCapturedTensors);
  }
  const char* name =
      role == Role::score ? "a tensor that score_mod captures" : "a tensor that mask_mod captures";
  for (const TensorView& tensor : function.tensors) check_captured(name, tensor, device, leader);
  return std::make_shared<BoundFunction>(
      BoundFunction{read_program(function, role), function.tensors, function.integers, function.floats});
}

void check_gradients(const CapturedGradients& gradients, const BoundFunction* function, Device device) {
  for (std::size_t at = 0; at < gradients.size(); ++at) {
    const std::optional<MutableTensorView>& gradient = gradients[at];
    if (!gradient) continue;
    const std::string name = fmt::format("grad_captured[{}]", at);
    if (function == nullptr || at >= function->tensors.size())
      refuse("{} is given, but score_mod has no such tensor to differentiate", name);
    const TensorView& tensor = function->tensors[at];
    check_is_floating(name.c_str(), tensor.dtype);
    check_is_floating(name.c_str(), gradient->dtype);
    check_captured(name.c_str(), gradient->read_only(), device, "q");
    const auto shape = [](const auto& view) { return std::span(view.shape.data(), view.rank); };
    if (!std::ranges::equal(shape(*gradient), shape(tensor)) || !is_contiguous(*gradient)) {
      refuse("{} has shape {}, but must be contiguous and have its tensor's shape, {}", name,
             shape_of(gradient->read_only()), shape_of(tensor));
    }
  }
}

}  // namespace foveal::core
