// Results that are worth keeping for as long as the process lives.
#pragma once

#include <mutex>
#include <string>
#include <unordered_map>

namespace foveal::core {

template <class Value>
class Memo {
 public:
  /// Calls make() if the key is new. The result stays where it is.
  template <class Make>
  const Value& find(const std::string& key, Make make) {
    const std::scoped_lock lock(mutex_);
    const auto known = values_.find(key);
    return known != values_.end() ? known->second : values_.emplace(key, make()).first->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, Value> values_;
};

}  // namespace foveal::core
