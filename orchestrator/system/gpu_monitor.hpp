// A GPU's load, from NVIDIA's management library. That is loaded on first use, so no build depends
// on it, and it creates no context on the device.
#pragma once

#include <string>

namespace shardprof {

class GpuMonitor {
 public:
  struct Reading {
    double busy_percent = 0;
    double used_bytes = 0;  // by all processes
  };

  /// By its bus id, or without one by its index. Throws `Error`, with the reason.
  GpuMonitor(const std::string& bus_id, unsigned index);

  /// 0 for a figure that the device does not report.
  Reading read() const;

 private:
  void* device_ = nullptr;
};

}  // namespace shardprof
