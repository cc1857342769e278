// The hardware that passes run on.
//
// A device that LibTorch knows as its accelerator needs no code here: `-d` names it, and
// `--load-library` loads an out-of-tree backend, as tests/support/mock_accelerator.cpp shows. Any
// other needs a `Device` of its own, which `open_device` returns.
#pragma once

#include <ATen/core/ivalue.h>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/messages.hpp"

namespace shardprof {

/// The counters of a device's tensor allocator, for this process.
struct AllocatorBytes {
  std::uint64_t allocated = 0;
  std::uint64_t peak = 0;      // since `reset_peak`
  std::uint64_t reserved = 0;  // taken from an accelerator, cached blocks included
  std::uint64_t segments = 0;  // into which that is divided; 0 for an allocator that has none
};

/// Where passes run: all that the measuring code knows of it.
class Device {
 public:
  virtual ~Device() = default;

  virtual c10::Device id() const = 0;
  virtual c10::IValue copy_in(const c10::IValue& value) = 0;
  virtual c10::IValue copy_out(const c10::IValue& value) = 0;
  /// Returns once the queued work is done, on every device that this process has used.
  virtual void synchronize() = 0;

  virtual AllocatorBytes memory() const = 0;
  virtual void reset_peak() = 0;
  /// Empty for the CPU.
  virtual std::optional<msg::AcceleratorInfo> describe() = 0;

  // Only some accelerators have these.
  virtual bool can_time_queued() const { return false; }
  /// Queues `before` and then `work` while the device is held back, and times the latter. Empty if
  /// they wait for the device, which is assumed once queuing has taken `limit_s`.
  virtual std::optional<QueuedTime> time_queued(const std::function<void()>& /*before*/,
                                                const std::function<void()>& /*work*/,
                                                double /*limit_s*/) {
    return std::nullopt;
  }
  /// Returns to the device what the allocator has reserved and does not use.
  virtual void empty_cache() {}
  virtual std::uint64_t free_bytes() const { return 0; }
  virtual std::optional<DriverCount> driver_count() { return std::nullopt; }
  virtual std::string uuid() const { return ""; }
};

/// Starts the threads and the BLAS, and loads kernels that nearly every model uses.
void compute_a_little(Device& device);

/// Takes "cpu", "cuda" or "cuda:1". Throws, with the reason, if there is no such device.
std::unique_ptr<Device> open_device(const std::string& name);

}  // namespace shardprof
