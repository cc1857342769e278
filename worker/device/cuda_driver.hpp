// What LibTorch's device-generic interface does not tell. NVIDIA's driver is loaded on first use,
// so no build depends on it. A process that has called one of these must not fork.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "common/gpu_monitor.hpp"
#include "common/measurements.hpp"

namespace shardprof {

/// Whether a library has been loaded whose own kind of device answers to the driver's interface, as
/// the tests' mock does. It says so with the function `shardprof_has_cuda_driver`.
bool backend_has_cuda_driver();

/// Why no CUDA device can be used, and what to do; empty if the driver offers one.
std::string cuda_obstacle();

std::string cuda_device_name(int index);
/// Such as "0000:65:00.0". Unlike the index, it is the same to every library.
std::string cuda_bus_id(int index);

/// The same on every machine and in every container. Each MIG instance has its own.
std::string cuda_uuid(int index);

/// Reads what NVML counts for this process on a device.
class CudaProcessMeter {
 public:
  /// Before this process has a context there.
  explicit CudaProcessMeter(int index);

  /// The device must be the current one. Empty where NVML does not tell.
  std::optional<DriverCount> read();

 private:
  int index_;
  std::optional<GpuMonitor> gpu_;
  std::map<unsigned, std::uint64_t> earlier_bytes_;
  std::optional<unsigned> number_;
};

/// Keeps the current device from starting what is queued on its default stream from now on, until
/// this is destroyed. It gives way after `limit`, since the caller may be waiting for the device.
class CudaHold {
 public:
  explicit CudaHold(std::chrono::duration<double> limit);
  CudaHold(const CudaHold&) = delete;
  CudaHold& operator=(const CudaHold&) = delete;
  ~CudaHold();

  bool has_given_way() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// The newest CUDA that the driver supports, such as "CUDA 12.9".
std::string cuda_driver_version();

}  // namespace shardprof
