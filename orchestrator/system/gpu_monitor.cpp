#include "orchestrator/system/gpu_monitor.hpp"

#include <array>

#include "common/optional_library.hpp"

namespace shardprof {
namespace {

/// Its functions return 0 for success.
const OptionalLibrary& nvml() {
  static const OptionalLibrary library("libnvidia-ml.so.1");
  return library;
}

}  // namespace

GpuMonitor::GpuMonitor(const std::string& bus_id, unsigned index) {
  int status = nvml().call("nvmlInit_v2");
  if (status == 0) {
    status = bus_id.empty()
                 ? nvml().call("nvmlDeviceGetHandleByIndex_v2", index, &device_)
                 : nvml().call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &device_);
  }
  if (status != 0) throw Error("NVML answers with error " + std::to_string(status));
  read();  // so that a missing function is found here
}

GpuMonitor::Reading GpuMonitor::read() const {
  std::array<unsigned, 2> percent{};          // the processors, the memory bus
  std::array<unsigned long long, 3> bytes{};  // total, free, used
  nvml().call("nvmlDeviceGetUtilizationRates", device_, percent.data());
  nvml().call("nvmlDeviceGetMemoryInfo", device_, bytes.data());
  return {static_cast<double>(percent[0]), static_cast<double>(bytes[2])};
}

}  // namespace shardprof
