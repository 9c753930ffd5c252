#include "cuda/runtime/nvrtc.h"

#include <fmt/format.h>

#include <nvrtc.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/embedded_headers.h"
#include "cuda/runtime/nvrtc_choice.h"
#include "cuda/runtime/shared_library.h"

#define FOVEAL_NVRTC_FUNCTIONS(X) \
  X(nvrtcCompileProgram)          \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcGetCUBIN)                \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetNumSupportedArchs)    \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcGetSupportedArchs)       \
  X(nvrtcVersion)

namespace foveal::cuda::nvrtc {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLibraryNames{"libnvrtc.so.13", "libnvrtc.so.12"};

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define FOVEAL_DECLARE(function) decltype(&::function) function = nullptr;
  FOVEAL_NVRTC_FUNCTIONS(FOVEAL_DECLARE)
#undef FOVEAL_DECLARE

  explicit Library(void* handle) {
    constexpr const char* kRemedy = "this copy of NVRTC is damaged; install it again";
#define FOVEAL_BIND(function) bind_symbol(function, handle, FOVEAL_SYMBOL_NAME(function), kRemedy);
    FOVEAL_NVRTC_FUNCTIONS(FOVEAL_BIND)
#undef FOVEAL_BIND
  }

  void check(nvrtcResult result) const {
    if (result == NVRTC_SUCCESS) return;
    throw std::runtime_error(std::string("NVRTC failed: ") + nvrtcGetErrorString(result));
  }

  [[nodiscard]] Release release() const {
    Release release;
    int count = 0;
    check(nvrtcVersion(&release.major, &release.minor));
    check(nvrtcGetNumSupportedArchs(&count));
    release.architectures.resize(static_cast<std::size_t>(count));
    check(nvrtcGetSupportedArchs(release.architectures.data()));
    return release;
  }
};

/// The NVRTC for one compute capability.
struct Compiler {
  Library api;
  Release release;
  int architecture = 0;
  /// Why the driver cannot load its kernels; empty if it can.
  std::string refusal{};
  /// Tells patch releases apart, which nvrtcVersion does not.
  std::uintmax_t file_bytes = 0;
};

std::vector<fs::path>& search_path() {
  static std::vector<fs::path> folders;
  return folders;
}

struct Place {
  fs::path file;
  int flags;
};

/// The framework's own copy comes first, since it is in memory already.
std::vector<Place> places() {
  std::vector<fs::path> folders = search_path();
  // The loader answers a bare name with a loaded copy, which would hide the ones in these folders.
  const char* listed = secure_getenv("LD_LIBRARY_PATH");
  std::istringstream entries(listed != nullptr ? listed : "");
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (fs::path(entry).is_absolute()) folders.emplace_back(entry);
  }
  folders.emplace_back();

  std::vector<Place> all;
  all.reserve((1 + folders.size()) * kLibraryNames.size());
  for (const char* name : kLibraryNames) all.push_back({name, RTLD_NOW | RTLD_NOLOAD});
  for (const fs::path& folder : folders) {
    for (const char* name : kLibraryNames) all.push_back({folder / name, RTLD_NOW});
  }
  return all;
}

void finish_loading(Compiler& compiler) {
  Dl_info origin{};
  if (dladdr(reinterpret_cast<void*>(compiler.api.nvrtcVersion), &origin) == 0) return;
  const fs::path file = origin.dli_fname;
  std::error_code ignored;
  compiler.file_bytes = fs::file_size(file, ignored);
  // NVRTC opens its builtins by bare name, which finds a wheel's copy only if that is already loaded.
  dlopen((file.parent_path() / ("libnvrtc-builtins.so." + compiler.release.version())).c_str(), RTLD_NOW);
}

Compiler find_compiler(int capability) {
  const Target target{.capability = capability, .driver = driver_cuda_version()};
  std::vector<void*> handles;
  std::vector<Release> releases;
  std::optional<Choice> choice;
  for (const Place& place : places()) {
    void* handle = dlopen(place.file.c_str(), place.flags);
    if (handle == nullptr) continue;
    handles.push_back(handle);
    releases.push_back(Library(handle).release());
    choice = choose(releases, target);
    if (choice && choice->loadable) break;
  }
  // A copy that stayed would be given to whoever asks for NVRTC by its bare name.
  for (std::size_t at = 0; at < handles.size(); ++at) {
    if (!choice || at != choice->release) dlclose(handles[at]);
  }
  if (!choice) throw std::runtime_error(why_none_serves(releases, target));

  Compiler compiler{.api = Library(handles[choice->release]),
                    .release = releases[choice->release],
                    .architecture = choice->architecture,
                    .refusal = choice->loadable ? "" : why_none_serves(releases, target)};
  finish_loading(compiler);
  return compiler;
}

const Compiler& compiler_for(int capability) {
  static std::mutex mutex;
  static std::map<int, Compiler> compilers;
  const std::scoped_lock lock(mutex);
  if (const auto known = compilers.find(capability); known != compilers.end()) return known->second;
  return compilers.emplace(capability, find_compiler(capability)).first->second;
}

std::vector<std::string> options_of(const Compiler& compiler, int capability) {
  // wgmma exists only in Hopper's architecture-specific target.
  const std::string architecture = fmt::format("sm_{}{}", compiler.architecture, capability == 90 ? "a" : "");
  std::vector<std::string> options{"-arch=" + architecture, "-std=c++20", "-default-device",
                                   "--ptxas-options=-v"};
  // A hit in NVRTC's own cache comes without ptxas's report.
  if (std::pair(compiler.release.major, compiler.release.minor) >= std::pair(12, 9))
    options.emplace_back("-no-cache");
  return options;
}

nvrtcProgram create_program(const Library& api, const KernelSource& source) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, source.text.c_str(), (source.entry + ".cu").c_str(),
                                   static_cast<int>(names.size()), texts.data(), names.data()));
  return program;
}

template <class GetSize, class Get>
std::string read_output(const Library& api, nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  api.check(get_size(program, &size));
  std::string output(size, '\0');
  api.check(get(program, output.data()));
  return output;
}

}  // namespace

void set_search_path(std::vector<fs::path> folders) { search_path() = std::move(folders); }

std::string version(int capability) { return compiler_for(capability).release.version(); }

int architecture(int capability) { return compiler_for(capability).architecture; }

void require_loadable(int capability) {
  const std::string& refusal = compiler_for(capability).refusal;
  if (!refusal.empty()) throw std::runtime_error(refusal);
}

std::string fingerprint(int capability) {
  const Compiler& compiler = compiler_for(capability);
  std::string text =
      fmt::format("NVRTC {} of {} bytes, headers ", compiler.release.version(), compiler.file_bytes);
  text += embedded_headers_digest();
  for (const std::string& option : options_of(compiler, capability)) text += ' ' + option;
  return text;
}

CompiledKernel compile(const KernelSource& source, int capability) {
  const Compiler& compiler = compiler_for(capability);
  const Library& api = compiler.api;
  const std::vector<std::string> options = options_of(compiler, capability);
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  nvrtcProgram program = create_program(api, source);
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> owner(&program,
                                                                               api.nvrtcDestroyProgram);
  const nvrtcResult result =
      api.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  std::string log = read_output(api, program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error(fmt::format("NVRTC {} could not compile {} ({}):\n{}\nThe source was:\n{}",
                                         compiler.release.version(), source.entry,
                                         api.nvrtcGetErrorString(result), log, source.text));
  }
  return {.cubin = read_output(api, program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
          .log = std::move(log)};
}

}  // namespace foveal::cuda::nvrtc
