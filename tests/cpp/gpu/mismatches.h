// Compares many values and fails once, listing the first few that differ.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>

namespace foveal::test {

/// Reports when it goes out of scope. Unsigned values are bit patterns and are shown in hexadecimal.
class Mismatches {
 public:
  /// Such as {{"row", 3}, {"column", 8}}.
  using Place = std::initializer_list<std::pair<const char*, long long>>;

  explicit Mismatches(std::string subject) : subject_(std::move(subject)) {}
  Mismatches(const Mismatches&) = delete;
  Mismatches& operator=(const Mismatches&) = delete;

  ~Mismatches() {
    if (wrong_ == 0) return;
    ADD_FAILURE() << subject_ << ": " << wrong_ << " of " << compared_ << " values are wrong" << list_.str();
  }

  template <class T>
  void compare(T actual, std::type_identity_t<T> expected, Place place) {
    record(actual == expected, actual, expected, place);
  }

  template <class T>
  void record(bool right, T actual, T expected, Place place) {
    ++compared_;
    if (right || ++wrong_ > kListed) return;
    list_ << "\n " << std::dec;
    for (const auto& [axis, index] : place) list_ << ' ' << axis << ' ' << index << ',';
    if constexpr (std::is_unsigned_v<T>) list_ << std::hex << std::showbase;
    list_.precision(9);
    list_ << " got " << actual << ", expected " << expected;
  }

 private:
  static constexpr int kListed = 4;

  std::string subject_;
  std::ostringstream list_;
  long long compared_ = 0;
  long long wrong_ = 0;
};

}  // namespace foveal::test
