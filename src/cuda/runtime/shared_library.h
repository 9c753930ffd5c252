// A library loaded at run time, so that foveal installs and runs on machines that lack it.
#pragma once

#include <fmt/format.h>

#include <dlfcn.h>

#include <stdexcept>
#include <string>

// Expands its argument first: cuda.h defines names such as cuCtxPushCurrent as their _v2 symbols.
#define FOVEAL_SYMBOL_NAME(function) FOVEAL_QUOTED(function)
#define FOVEAL_QUOTED(text) #text

namespace foveal::cuda {

/// Sets `function` to the library's symbol of that name, or throws an error that ends with `remedy`.
template <class Function>
void bind_symbol(Function*& function, void* library, const char* name, const char* remedy) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(fmt::format("{} was not found: {}", name, remedy));
}

}  // namespace foveal::cuda
