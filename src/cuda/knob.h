#pragma once
#include <cstdlib>
namespace foveal::cuda {
inline const char* knob_text(const char* name) {
  static const bool on = std::getenv("E_ON") != nullptr;
  return on ? std::getenv(name) : nullptr;
}
inline int knob(const char* name, int usual) {
  const char* text = knob_text(name);
  return text != nullptr ? std::atoi(text) : usual;
}
inline bool knob_at(const char* name, int usual, int size) {
  return (knob(name, usual) >> (size <= 64 ? 0 : size <= 128 ? 1 : 2) & 1) != 0;
}
}  // namespace foveal::cuda
