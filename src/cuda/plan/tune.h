#pragma once
#include <cstdlib>
inline int tune(const char* name, int otherwise) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : otherwise;
}
