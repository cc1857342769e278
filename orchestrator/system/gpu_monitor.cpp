#include "orchestrator/system/gpu_monitor.hpp"

#include <dlfcn.h>

#include <array>

#include "common/error.hpp"

namespace shardprof {
namespace {

/// Returns the library's status, which is 0 for success.
template <typename... Arguments>
int call(const char* name, Arguments... arguments) {
  static void* const library = ::dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  if (library == nullptr) throw Error("libnvidia-ml.so.1 is not installed");
  void* function = ::dlsym(library, name);
  if (function == nullptr) throw Error(std::string("libnvidia-ml.so.1 lacks ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

GpuMonitor::GpuMonitor(const std::string& bus_id, unsigned index) {
  int status = call("nvmlInit_v2");
  if (status == 0) {
    status = bus_id.empty() ? call("nvmlDeviceGetHandleByIndex_v2", index, &device_)
                            : call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &device_);
  }
  if (status != 0) throw Error("NVML answers with error " + std::to_string(status));
  read();  // so that a missing function is found here
}

GpuMonitor::Reading GpuMonitor::read() const {
  std::array<unsigned, 2> percent{};          // the processors, the memory bus
  std::array<unsigned long long, 3> bytes{};  // total, free, used
  call("nvmlDeviceGetUtilizationRates", device_, percent.data());
  call("nvmlDeviceGetMemoryInfo", device_, bytes.data());
  return {static_cast<double>(percent[0]), static_cast<double>(bytes[2])};
}

}  // namespace shardprof
