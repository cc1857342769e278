#pragma once

#include <ATen/core/ivalue.h>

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
  virtual std::optional<msg::AcceleratorInfo> describe() const = 0;
};

/// Takes "cpu", "cuda" or "cuda:1". Throws, with the reason, if there is no such device.
std::unique_ptr<Device> open_device(const std::string& name);

}  // namespace shardprof
