// What LibTorch's device-generic interface does not tell. NVIDIA's driver is loaded on first use,
// so no build depends on it. A process that has called one of these must not fork.
#pragma once

#include <string>

namespace shardprof {

/// Why no CUDA device can be used, and what to do; empty if the driver offers one.
std::string cuda_obstacle();

std::string cuda_device_name(int index);
/// Such as "0000:65:00.0". Unlike the index, it is the same to every library.
std::string cuda_bus_id(int index);

/// The newest CUDA that the driver supports, such as "CUDA 12.9".
std::string cuda_driver_version();

}  // namespace shardprof
