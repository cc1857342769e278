// What a worker takes on an accelerator. docs/gpu.md says how a stage's memory follows from it.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "worker/device/device.hpp"

namespace shardprof {

/// What PyTorch's caching allocator reserves for tensors of these sizes, within a long stage of
/// such layers. It cuts tensors from segments, and leaves gaps where none fits. A layer that is
/// alone on the device shows nothing of that, as it fills few segments.
std::uint64_t packed_bytes(const std::vector<std::uint64_t>& sizes);

/// What a worker takes on an accelerator, beyond what one with no model does.
struct DeviceUse {
  std::uint64_t peak_bytes = 0;      // that the allocator gave out at one time
  std::uint64_t reserved_bytes = 0;  // that the allocator took from the device for that
  std::uint64_t library_bytes = 0;   // that did not go through it, such as kernels' code
};

/// Counts from the state in which `describe_runtime` measures a worker with no model: with its
/// context, and with the BLAS and its workspace. So a stage's sum has those once.
class DeviceMemory {
 public:
  /// Brings the device into that state.
  explicit DeviceMemory(Device& device);

  /// For a step in which libraries may take memory. It is too slow for every pass.
  void watch(const std::function<void()>& step);

  /// Given the allocator's counters after a pass.
  DeviceUse use(const AllocatorBytes& counters) const;

 private:
  Device& device_;
  AllocatorBytes base_;
  std::int64_t library_bytes_ = 0;
};

}  // namespace shardprof
