#include "cuda/runtime/kernel_cache.h"

#include <fmt/format.h>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <system_error>

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

/// Far above any real entry, so that a damaged one cannot exhaust memory.
constexpr off_t kMaxEntryBytes = off_t{1} << 28;

/// An entry is this header, then the key, the log and the cubin.
struct Header {
  /// Of everything after this member.
  std::uint64_t checksum;
  std::uint64_t key_bytes;
  std::uint64_t log_bytes;
};

std::uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

std::uint64_t checksum_of(std::string_view entry) { return hash_of(entry.substr(sizeof(Header::checksum))); }

std::string encode(std::string_view key, const CompiledKernel& kernel) {
  Header header{.checksum = 0, .key_bytes = key.size(), .log_bytes = kernel.log.size()};
  std::string entry(reinterpret_cast<const char*>(&header), sizeof header);
  entry.append(key).append(kernel.log).append(kernel.cubin);
  header.checksum = checksum_of(entry);
  std::memcpy(entry.data(), &header, sizeof header);
  return entry;
}

std::optional<CompiledKernel> decode(std::string_view key, std::string_view entry) {
  Header header{};
  if (entry.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, entry.data(), sizeof header);
  if (header.checksum != checksum_of(entry)) return std::nullopt;
  entry.remove_prefix(sizeof header);
  if (header.key_bytes != key.size() || !entry.starts_with(key)) return std::nullopt;
  entry.remove_prefix(key.size());
  if (header.log_bytes > entry.size()) return std::nullopt;
  return CompiledKernel{.cubin = std::string(entry.substr(header.log_bytes)),
                        .log = std::string(entry.substr(0, header.log_bytes))};
}

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (is_open()) close(descriptor_);
  }

  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }

  /// An entry is code that will run, so one that another user could have written reads as empty.
  /// Root, who builds container images, could replace the library itself.
  [[nodiscard]] std::string read_if_trusted() const {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode) ||
        (status.st_uid != geteuid() && status.st_uid != 0) || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
        status.st_size > kMaxEntryBytes) {
      return {};
    }
    std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
    return read(descriptor_, bytes.data(), bytes.size()) == status.st_size ? bytes : std::string();
  }

  [[nodiscard]] bool write_whole(std::string_view bytes) const {
    return write(descriptor_, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  }

 private:
  int descriptor_;
};

fs::path environment_path(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

fs::path cache_directory() {
  if (fs::path chosen = environment_path("FOVEAL_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = environment_path("XDG_CACHE_HOME"); !caches.empty()) return caches / "foveal";
  if (const fs::path home = environment_path("HOME"); !home.empty()) return home / ".cache" / "foveal";
  return {};
}

std::optional<CompiledKernel> KernelCache::find(std::string_view key) const {
  if (directory_.empty()) return std::nullopt;
  const File file(open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return file.is_open() ? decode(key, file.read_if_trusted()) : std::nullopt;
}

void KernelCache::store(std::string_view key, const CompiledKernel& kernel) const {
  if (directory_.empty()) return;
  std::error_code ignored;
  if (fs::create_directories(directory_, ignored)) fs::permissions(directory_, fs::perms::owner_all, ignored);

  const fs::path path = path_of(key);
  std::string draft = path.string() + ".XXXXXX";
  const File file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file.is_open()) return;
  // No fsync: the checksum catches an entry that a crash left half written.
  if (!file.write_whole(encode(key, kernel)) || rename(draft.c_str(), path.c_str()) != 0)
    unlink(draft.c_str());
}

fs::path KernelCache::path_of(std::string_view key) const {
  return directory_ / (fmt::format("{}.kernel", hash_of(key)));
}

}  // namespace foveal::cuda
