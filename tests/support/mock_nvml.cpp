// Stands in for NVIDIA's management library, with one device of fixed readings.
// It lists the processes of the mock accelerator, by other numbers than their own, as in a
// container. With $MOCK_SANDBOX they are all one process.
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

struct Process {
  unsigned number = 0;
  unsigned long long bytes = 0;
  unsigned long long instances = 0;
};

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = nullptr;
  return index == 0 ? 0 : 2;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*id*/, void** device) {
  *device = nullptr;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count, Process* listed) {
  constexpr unsigned offset = 5'000'000;
  const bool is_sandbox = std::getenv("MOCK_SANDBOX") != nullptr;
  *count = 0;
  for (const auto& file : std::filesystem::directory_iterator(std::getenv("MOCK_FOLDER"))) {
    const int pid = std::stoi(file.path().filename());
    if (::kill(pid, 0) != 0) continue;
    if (*count == 0 || !is_sandbox) listed[(*count)++] = {is_sandbox ? offset : pid + offset};
    unsigned long long bytes = 0;
    std::ifstream(file.path()) >> bytes;
    listed[*count - 1].bytes += bytes;
  }
  return 0;
}

int nvmlDeviceGetUtilizationRates(void* /*device*/, unsigned* percent) {
  constexpr int not_supported = 3;
  if (std::getenv("MOCK_NVML_LACKS_LOAD") != nullptr) return not_supported;
  percent[0] = 73;
  percent[1] = 5;
  return 0;
}

int nvmlDeviceGetViolationStatus(void* /*device*/, int /*policy*/, unsigned long long* times) {
  static unsigned long long nanoseconds = 5;
  if (std::getenv("MOCK_NVML_IS_HOT") != nullptr) nanoseconds += 1000;
  times[1] = nanoseconds;
  return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void* /*device*/, unsigned long long* reasons) {
  const char* given = std::getenv("MOCK_NVML_SLOWED_BY");
  *reasons = given != nullptr ? std::stoull(given) : 0;
  return 0;
}

int nvmlDeviceGetMemoryInfo(void* /*device*/, unsigned long long* bytes) {
  bytes[0] = 8000;
  bytes[1] = 5000;
  bytes[2] = 3000;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
