// A GPU's load, from NVIDIA's management library. That is loaded on first use, so no build depends
// on it, and it creates no context on the device. A figure that the device does not report is
// empty.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace shardprof {

class GpuMonitor {
 public:
  /// By its bus id, or without one by its index. Throws `Error`, with the reason.
  GpuMonitor(const std::string& bus_id, unsigned index);

  std::optional<double> busy_percent() const;
  /// By all processes.
  std::optional<double> used_bytes() const;
  /// By the driver's number for each process, which in a container is not the process's own. A
  /// number that is listed twice is left out.
  std::map<unsigned, std::uint64_t> bytes_by_process() const;
  /// For how long heat has kept its clock down, since some fixed moment.
  std::optional<double> seconds_too_hot() const;
  /// Whether it does so now, which more devices tell.
  bool is_too_hot() const;

 private:
  void* device_ = nullptr;
};

}  // namespace shardprof
