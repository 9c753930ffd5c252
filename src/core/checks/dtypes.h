// Checks of element types. Each throws DTypeError, naming the argument.
#pragma once

#include "core/text.h"
#include "foveal/tensor.h"

namespace foveal::core {

inline void check_is(const char* name, DType dtype, DType wanted) {
  if (dtype != wanted) refuse_dtype(name, dtype, fmt::format("{}", wanted));
}

inline void check_is_floating(const char* name, DType dtype) {
  if (dtype != DType::float16 && dtype != DType::bfloat16 && dtype != DType::float32) {
    refuse_dtype(name, dtype, "float16, bfloat16 or float32");
  }
}

inline void check_is_index(const char* name, DType dtype) {
  if (dtype != DType::int32 && dtype != DType::int64) refuse_dtype(name, dtype, "int32 or int64");
}

inline void check_is_like(const char* name, DType dtype, const char* model, DType model_dtype) {
  if (dtype != model_dtype) refuse_dtype(name, dtype, fmt::format("{} like {}", model_dtype, model));
}

inline void check_is_like_q_or_float32(const char* name, DType dtype, DType q_dtype) {
  if (q_dtype == DType::float32) check_is_like(name, dtype, "q", q_dtype);
  if (dtype != q_dtype && dtype != DType::float32) {
    refuse_dtype(name, dtype, fmt::format("{} like q, or float32", q_dtype));
  }
}

}  // namespace foveal::core
