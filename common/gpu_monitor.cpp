#include "common/gpu_monitor.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "common/os.hpp"

namespace shardprof {
namespace {

/// Its functions return 0 for success.
const OptionalLibrary& nvml() {
  static const OptionalLibrary library("libnvidia-ml.so.1");
  return library;
}

/// Drivers differ in which functions they have, and devices in which they answer.
template <typename... Arguments>
bool answers(const char* function, Arguments... arguments) {
  return nvml().has(function) && nvml().call(function, arguments...) == 0;
}

void check(int status) {
  if (status == 0) return;
  if (!nvml().has("nvmlErrorString"))
    throw Error("NVML answers with error " + std::to_string(status));
  throw Error(std::string("NVML says: ") + nvml().call<const char*>("nvmlErrorString", status));
}

}  // namespace

GpuMonitor::GpuMonitor(const std::string& bus_id, unsigned index) {
  check(nvml().call("nvmlInit_v2"));
  check(bus_id.empty() ? nvml().call("nvmlDeviceGetHandleByIndex_v2", index, &device_)
                       : nvml().call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &device_));
}

std::optional<double> GpuMonitor::busy_percent() const {
  std::array<unsigned, 2> percent{};  // the processors, the memory bus
  if (!answers("nvmlDeviceGetUtilizationRates", device_, percent.data())) return std::nullopt;
  return percent[0];
}

std::optional<double> GpuMonitor::used_bytes() const {
  std::array<unsigned long long, 3> bytes{};  // total, free, used
  if (!answers("nvmlDeviceGetMemoryInfo", device_, bytes.data())) return std::nullopt;
  return static_cast<double>(bytes[2]);
}

std::map<unsigned, std::uint64_t> GpuMonitor::bytes_by_process() const {
  struct Process {
    unsigned number;
    unsigned long long bytes;
    std::array<unsigned, 2> instances;
  };
  constexpr auto not_known = std::numeric_limits<unsigned long long>::max();
  unsigned count = 4096;
  std::vector<Process> listed(count);
  if (!answers("nvmlDeviceGetComputeRunningProcesses_v3", device_, &count, listed.data()))
    return {};
  listed.resize(count);
  std::map<unsigned, std::uint64_t> bytes;
  for (const Process& process : listed) {
    const bool is_alone = std::ranges::count(listed, process.number, &Process::number) == 1;
    if (is_alone && process.bytes != not_known) bytes[process.number] = process.bytes;
  }
  return bytes;
}

std::optional<double> GpuMonitor::seconds_too_hot() const {
  constexpr int thermal_policy = 1;
  std::array<unsigned long long, 2> times{};  // the present, and the nanoseconds slowed down
  if (!answers("nvmlDeviceGetViolationStatus", device_, thermal_policy, times.data()))
    return std::nullopt;
  return static_cast<double>(times[1]) / 1e9;
}

bool GpuMonitor::is_too_hot() const {
  constexpr unsigned long long thermal_reasons = 0x20 | 0x40;  // by software, by hardware
  unsigned long long reasons = 0;
  return answers("nvmlDeviceGetCurrentClocksThrottleReasons", device_, &reasons) &&
         (reasons & thermal_reasons) != 0;
}

}  // namespace shardprof
