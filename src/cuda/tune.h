// A launch choice that an environment variable can override, for sweeps.
#pragma once

#include <cstdlib>

namespace foveal::cuda {

inline int tune(const char* name, int fallback) {
  const char* setting = std::getenv(name);
  return setting == nullptr ? fallback : std::atoi(setting);
}

}  // namespace foveal::cuda
