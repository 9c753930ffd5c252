#include "cuda/nvrtc.h"

#include <nvrtc.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "cuda/embedded_headers.h"
#include "cuda/shared_library.h"

#define FOVEAL_NVRTC_FUNCTIONS(X) \
  X(nvrtcCompileProgram)          \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcGetCUBIN)                \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcVersion)

namespace foveal::cuda::nvrtc {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLibraryNames{"libnvrtc.so.13", "libnvrtc.so.12"};
constexpr const char* kRemedy =
    "foveal compiles its GPU kernels with NVRTC 12 or 13. Install a CUDA build of PyTorch, or run "
    "`pip install nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for a CUDA 12 driver), or put a CUDA toolkit's "
    "lib64 folder on LD_LIBRARY_PATH";

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define FOVEAL_DECLARE(function) decltype(&::function) function = nullptr;
  FOVEAL_NVRTC_FUNCTIONS(FOVEAL_DECLARE)
#undef FOVEAL_DECLARE
  int major = 0;
  int minor = 0;
  /// Tells patch releases apart, which nvrtcVersion does not.
  std::uintmax_t file_bytes = 0;

  [[nodiscard]] std::string version() const { return std::to_string(major) + '.' + std::to_string(minor); }
};

std::vector<fs::path>& search_path() {
  static std::vector<fs::path> folders;
  return folders;
}

/// The framework's own copy comes first: it suits the driver, where a newer toolkit's may not.
void* open_library() {
  for (const char* name : kLibraryNames) {
    if (void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return handle;
  }
  for (const fs::path& folder : search_path()) {
    for (const char* name : kLibraryNames) {
      if (void* handle = dlopen((folder / name).c_str(), RTLD_NOW)) return handle;
    }
  }
  for (const char* name : kLibraryNames) {
    if (void* handle = dlopen(name, RTLD_NOW)) return handle;
  }
  throw std::runtime_error(std::string("libnvrtc could not be loaded: ") + kRemedy);
}

Library load() {
  void* handle = open_library();
  Library api;
#define FOVEAL_BIND(function) bind_symbol(api.function, handle, FOVEAL_SYMBOL_NAME(function), kRemedy);
  FOVEAL_NVRTC_FUNCTIONS(FOVEAL_BIND)
#undef FOVEAL_BIND
  api.nvrtcVersion(&api.major, &api.minor);

  Dl_info origin{};
  if (dladdr(reinterpret_cast<void*>(api.nvrtcVersion), &origin) != 0) {
    const fs::path file = origin.dli_fname;
    std::error_code ignored;
    api.file_bytes = fs::file_size(file, ignored);
    // NVRTC opens its builtins by bare name, which finds a wheel's copy only if that is already loaded.
    dlopen((file.parent_path() / ("libnvrtc-builtins.so." + api.version())).c_str(), RTLD_NOW);
  }
  return api;
}

const Library& library() {
  static const Library api = load();
  return api;
}

void check(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  throw std::runtime_error(std::string("NVRTC failed: ") + library().nvrtcGetErrorString(result));
}

std::vector<std::string> options_for(int capability) {
  // wgmma exists only in Hopper's architecture-specific target.
  const std::string architecture = "sm_" + std::to_string(capability) + (capability == 90 ? "a" : "");
  std::vector<std::string> options{"-arch=" + architecture, "-std=c++20", "-default-device",
                                   "--ptxas-options=-v"};
  // A hit in NVRTC's own cache comes without ptxas's report.
  if (std::pair(library().major, library().minor) >= std::pair(12, 9)) options.emplace_back("-no-cache");
  return options;
}

nvrtcProgram create_program(const KernelSource& source) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  check(library().nvrtcCreateProgram(&program, source.text.c_str(), (source.entry + ".cu").c_str(),
                                     static_cast<int>(names.size()), texts.data(), names.data()));
  return program;
}

template <class GetSize, class Get>
std::string read_output(nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string output(size, '\0');
  check(get(program, output.data()));
  return output;
}

}  // namespace

void set_search_path(std::vector<fs::path> folders) { search_path() = std::move(folders); }

std::string version() { return library().version(); }

std::string fingerprint(int capability) {
  std::string text =
      "NVRTC " + version() + " of " + std::to_string(library().file_bytes) + " bytes, headers ";
  text += embedded_headers_digest();
  for (const std::string& option : options_for(capability)) text += ' ' + option;
  return text;
}

CompiledKernel compile(const KernelSource& source, int capability) {
  const Library& api = library();
  const std::vector<std::string> options = options_for(capability);
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  nvrtcProgram program = create_program(source);
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> owner(&program,
                                                                               api.nvrtcDestroyProgram);
  const nvrtcResult result =
      api.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  std::string log = read_output(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (result == NVRTC_ERROR_INVALID_OPTION) {
    throw std::runtime_error("NVRTC " + version() + " does not know GPUs of compute capability " +
                             std::to_string(capability / 10) + '.' + std::to_string(capability % 10) +
                             "; install a PyTorch built for a later CUDA, or a later nvidia-cuda-nvrtc");
  }
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error("NVRTC " + version() + " could not compile " + source.entry + " (" +
                             api.nvrtcGetErrorString(result) + "):\n" + log + "\nThe source was:\n" +
                             source.text);
  }
  return {.cubin = read_output(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), .log = std::move(log)};
}

}  // namespace foveal::cuda::nvrtc
