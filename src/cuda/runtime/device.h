// The GPUs of this machine.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace foveal::cuda {

struct DeviceInfo {
  int index = 0;
  std::string name{};
  /// 90 for compute capability 9.0.
  int capability = 0;
  int sm_count = 0;
  std::size_t l2_bytes = 0;
  /// The most shared memory that a block may have.
  int shared_bytes = 0;

  [[nodiscard]] int blocks_that_fit(int block_shared_bytes) const {
    // The system keeps this much of an SM's shared memory for each block.
    constexpr int kReservedBytes = 1024;
    return (shared_bytes + kReservedBytes) / (block_shared_bytes + kReservedBytes);
  }

  /// How much of L2 a plan may count on for data that it reads again.
  [[nodiscard]] std::int64_t usable_l2_bytes() const { return static_cast<std::int64_t>(l2_bytes) * 2 / 3; }
};

/// A usual GPU of that compute capability, to compile for when there is none.
DeviceInfo typical_device(int capability);

/// Throws std::runtime_error, saying what is missing, if there is no usable driver.
int device_count();
const DeviceInfo& device_info(int index);

/// Sees to it that a context of the device is current. The caller's own stays, since the null stream means
/// that context's stream. A thread that has none on this device gets the primary context for the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  bool pushed_ = false;
};

/// Copies device memory after all earlier work on the stream, and waits for it.
void copy_to_host(void* destination, const void* source, std::size_t bytes, int device, CUstream stream);

}  // namespace foveal::cuda
