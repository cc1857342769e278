#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string>

namespace shardprof {

/// Where passes run: all that the measuring code knows of it.
class Device {
 public:
  virtual ~Device() = default;

  virtual c10::Device id() const = 0;
  virtual c10::IValue copy_in(const c10::IValue& value) = 0;
  virtual c10::IValue copy_out(const c10::IValue& value) = 0;
  /// Returns once the work queued on the device is done.
  virtual void synchronize() = 0;
};

/// Takes "cpu", "cuda" or "cuda:1". Throws, with the reason, if there is no such device.
std::unique_ptr<Device> open_device(const std::string& name);

}  // namespace shardprof
