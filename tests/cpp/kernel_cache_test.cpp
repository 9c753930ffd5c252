#include "cuda/runtime/kernel_cache.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "cuda/runtime/embedded_headers.h"
#include "cuda/runtime/jit.h"
#include "cuda/runtime/nvrtc.h"

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;
using testing::ThrowsMessage;

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void overwrite(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

/// Sets or removes an environment variable for a scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(before_ ? before_->c_str() : nullptr); }

  void set(const char* value) const { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

class KernelCacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  static fs::path new_folder() {
    std::string pattern = fs::temp_directory_path() / "foveal-test-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("no temporary folder");
    return pattern;
  }

  [[nodiscard]] std::vector<fs::path> files() const { return {fs::directory_iterator(directory), {}}; }

  [[nodiscard]] bool holds_kernel(std::string_view key) const {
    const auto found = cache.find(key);
    return found && found->cubin == kernel.cubin && found->log == kernel.log;
  }

  const fs::path root = new_folder();
  const fs::path directory = root / "made" / "on demand";
  const KernelCache cache{directory};
  const CompiledKernel kernel{.cubin = std::string("bytes\0with\0nulls", 16), .log = "12 registers\n"};
};

TEST_F(KernelCacheTest, ReturnsWhatWasStoredUnderTheKey) {
  EXPECT_FALSE(cache.find("key"));
  cache.store("key", kernel);
  EXPECT_TRUE(holds_kernel("key"));
  EXPECT_FALSE(cache.find("other key"));
}

TEST_F(KernelCacheTest, IsPrivateToTheUser) {
  cache.store("key", kernel);
  EXPECT_EQ(fs::status(directory).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(files().at(0)).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(KernelCacheTest, IgnoresAnEntryThatOthersCanWrite) {
  for (const fs::perms permission : {fs::perms::group_write, fs::perms::others_write}) {
    cache.store("key", kernel);
    ASSERT_TRUE(holds_kernel("key"));
    fs::permissions(files().at(0), permission, fs::perm_options::add);
    EXPECT_FALSE(cache.find("key"));
  }
}

TEST_F(KernelCacheTest, TrustsRootButNoOtherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  constexpr uid_t kReader = 60'001;
  constexpr uid_t kStranger = 60'002;
  cache.store("key", kernel);
  const fs::path entry = files().at(0);
  for (const fs::path& path : {root, directory.parent_path(), directory, entry})
    fs::permissions(path, fs::perms::all & ~(fs::perms::group_write | fs::perms::others_write));

  for (const uid_t owner : {uid_t{0}, kReader, kStranger}) {
    ASSERT_EQ(chown(entry.c_str(), owner, 0), 0);
    ASSERT_EQ(seteuid(kReader), 0);
    EXPECT_EQ(holds_kernel("key"), owner != kStranger) << "owned by " << owner;
    ASSERT_EQ(seteuid(0), 0);
  }
}

TEST_F(KernelCacheTest, MissesOnEveryTruncationAndEveryDamagedByte) {
  cache.store("key", kernel);
  const fs::path path = files().at(0);
  const std::string intact = contents_of(path);
  for (std::size_t at = 0; at < intact.size(); ++at) {
    overwrite(path, intact.substr(0, at));
    EXPECT_FALSE(cache.find("key")) << "cut at " << at;
    std::string damaged = intact;
    ++damaged[at];
    overwrite(path, damaged);
    EXPECT_FALSE(cache.find("key")) << "damaged at " << at;
  }
  cache.store("key", kernel);
  EXPECT_TRUE(holds_kernel("key"));
}

TEST_F(KernelCacheTest, MissesWhenTwoKeysShareAFileName) {
  cache.store("key", {.cubin = "another kernel"});
  const fs::path path = files().at(0);
  fs::remove(path);
  cache.store("key 2", kernel);
  fs::rename(files().at(0), path);
  EXPECT_FALSE(cache.find("key"));
}

TEST_F(KernelCacheTest, KeepsNothingWhereItCannotWrite) {
  overwrite(root / "made", "a file where a folder should be");
  for (const KernelCache& unusable : {cache, KernelCache({})}) {
    unusable.store("key", kernel);
    EXPECT_FALSE(unusable.find("key"));
  }
}

TEST_F(KernelCacheTest, LeavesNothingBehindOnAFullDisk) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit tiny{.rlim_cur = 10, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  cache.store("key", kernel);
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(files(), IsEmpty());
}

TEST_F(KernelCacheTest, RacingWritersNeverHideAnEntry) {
  cache.store("key", kernel);
  std::vector<std::jthread> racers(4);
  for (std::jthread& racer : racers) {
    racer = std::jthread([&] {
      for (int round = 0; round < 100; ++round) {
        cache.store("key", kernel);
        EXPECT_TRUE(holds_kernel("key"));
      }
    });
  }
  racers.clear();
  EXPECT_THAT(files(), SizeIs(1));
}

TEST(CacheDirectory, FollowsTheEnvironment) {
  const ScopedVariable own("FOVEAL_CACHE_DIR", "/own");
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  const ScopedVariable home("HOME", "/home/user");
  EXPECT_EQ(cache_directory(), "/own");
  own.set("");
  EXPECT_EQ(cache_directory(), "/caches/foveal");
  caches.set(nullptr);
  EXPECT_EQ(cache_directory(), "/home/user/.cache/foveal");
  home.set(nullptr);
  EXPECT_EQ(cache_directory(), "");
}

class CompileCachedTest : public KernelCacheTest {
 protected:
  void SetUp() override {
    try {
      nvrtc::version(90);
    } catch (const std::runtime_error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static KernelSource storing(const std::string& value) {
    return {
        .entry = "store",
        .text =
            "#include \"rules/portable.h\"\nextern \"C\" __global__ void store(foveal::i64* to) { *to = " +
            value + "; }"};
  }

  const ScopedVariable variable{"FOVEAL_CACHE_DIR", directory.c_str()};
};

TEST_F(CompileCachedTest, ReusesTheCubinAndItsLog) {
  const CompiledKernel first = compile_cached(storing("1"), 90);
  EXPECT_THAT(first.cubin, testing::StartsWith("\177ELF"));
  EXPECT_THAT(first.log, testing::AllOf(HasSubstr("sm_90a"), HasSubstr("registers"), HasSubstr("spill")));
  const auto long_ago = fs::last_write_time(files().at(0)) - std::chrono::hours(1);
  fs::last_write_time(files().at(0), long_ago);

  const CompiledKernel second = compile_cached(storing("1"), 90);
  EXPECT_EQ(second.cubin, first.cubin);
  EXPECT_EQ(second.log, first.log);
  EXPECT_TRUE(fs::last_write_time(files().at(0)) == long_ago) << "the entry was written again";
}

TEST_F(CompileCachedTest, TellsSourcesAndArchitecturesApart) {
  const std::string cubin = compile_cached(storing("1"), 90).cubin;
  EXPECT_NE(compile_cached(storing("2"), 90).cubin, cubin);
  EXPECT_THAT(compile_cached(storing("1"), 80).log, HasSubstr("sm_80"));
  EXPECT_THAT(files(), SizeIs(3));
}

TEST_F(CompileCachedTest, KeysOnTheCompilerAndTheHeaders) {
  compile_cached(storing("1"), 90);
  EXPECT_THAT(contents_of(files().at(0)), testing::AllOf(HasSubstr("NVRTC " + nvrtc::version(90)),
                                                         HasSubstr(std::string(embedded_headers_digest()))));
}

TEST_F(CompileCachedTest, ReplacesATruncatedEntry) {
  const std::string cubin = compile_cached(storing("1"), 90).cubin;
  fs::resize_file(files().at(0), 100);
  EXPECT_EQ(compile_cached(storing("1"), 90).cubin, cubin);
  EXPECT_GT(fs::file_size(files().at(0)), cubin.size());
}

TEST_F(CompileCachedTest, ReportsTheCompilersMessages) {
  EXPECT_THAT([] { compile_cached(storing("missing"), 90); },
              ThrowsMessage<std::runtime_error>(HasSubstr("\"missing\" is undefined")));
  EXPECT_FALSE(fs::exists(directory));
}

}  // namespace
}  // namespace foveal::cuda
