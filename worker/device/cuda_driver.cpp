#include "worker/device/cuda_driver.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <iomanip>
#include <semaphore>
#include <sstream>
#include <unistd.h>

#include "common/os.hpp"

namespace shardprof {
namespace {

/// Its functions return 0 for success.
const OptionalLibrary& driver() {
  static const OptionalLibrary library("libcuda.so.1");
  return library;
}

std::string status_text(int status) {
  const char* text = nullptr;
  driver().call("cuGetErrorString", status, &text);
  return text != nullptr ? text : "error " + std::to_string(status);
}

void check(int status) {
  if (status != 0) throw Error("the NVIDIA driver says: " + status_text(status));
}

std::string device_text(const char* function, int index) {
  int device = 0;
  check(driver().call("cuDeviceGet", &device, index));
  std::array<char, 256> name{};
  check(driver().call(function, name.data(), static_cast<int>(name.size() - 1), device));
  return name.data();
}

/// In a container the driver may know this process by another number. It is then the one whose
/// memory follows an allocation of ours.
std::optional<unsigned> number_of_this_process(const GpuMonitor& gpu) {
  constexpr std::uint64_t page_bytes = 2 << 20;
  constexpr int attempts = 3;
  const auto pid = static_cast<unsigned>(::getpid());
  if (gpu.bytes_by_process().contains(pid)) return pid;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    // Workers that start together have different sizes.
    const std::uint64_t bytes = page_bytes * (1 + (pid + attempt) % 7);
    const auto before = gpu.bytes_by_process();
    std::uint64_t address = 0;
    if (driver().call("cuMemAlloc_v2", &address, bytes) != 0) break;
    auto during = gpu.bytes_by_process();
    check(driver().call("cuMemFree_v2", address));
    auto after = gpu.bytes_by_process();
    std::vector<unsigned> found;
    for (const auto& [number, held] : before) {
      if (during[number] == held + bytes && after[number] == held) found.push_back(number);
    }
    if (found.size() == 1) return found[0];
  }
  return std::nullopt;
}

}  // namespace

bool backend_has_cuda_driver() {
  void* const says = ::dlsym(RTLD_DEFAULT, "shardprof_has_cuda_driver");
  return says != nullptr && reinterpret_cast<bool (*)()>(says)();
}

std::string cuda_obstacle() {
  if (!driver().is_installed()) {
    return "there is no device, as no NVIDIA driver is installed (libcuda.so.1); install one";
  }
  const int status = driver().call("cuInit", 0U);
  if (status == 0) return "";
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return "the NVIDIA driver says: " + status_text(status) +
         (visible != nullptr ? std::string("; check CUDA_VISIBLE_DEVICES='") + visible + "'"
                             : "; check nvidia-smi");
}

std::string cuda_device_name(int index) { return device_text("cuDeviceGetName", index); }

std::string cuda_bus_id(int index) { return device_text("cuDeviceGetPCIBusId", index); }

std::string cuda_uuid(int index) {
  int device = 0;
  check(driver().call("cuDeviceGet", &device, index));
  std::array<unsigned char, 16> uuid{};
  check(driver().call("cuDeviceGetUuid_v2", uuid.data(), device));
  std::ostringstream text;
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text << '-';
    text << std::hex << std::setw(2) << std::setfill('0') << int{uuid[i]};
  }
  return text.str();
}

CudaProcessMeter::CudaProcessMeter(int index) : index_(index) {
  try {
    earlier_bytes_ = gpu_.emplace(cuda_bus_id(index), 0).bytes_by_process();
  } catch (const Error&) {
    gpu_.reset();  // a Jetson, for one, has no NVML
  }
}

std::optional<DriverCount> CudaProcessMeter::read() {
  if (gpu_ && !number_) number_ = number_of_this_process(*gpu_);
  if (!gpu_ || !number_) {
    gpu_.reset();
    return std::nullopt;
  }
  const auto bytes = gpu_->bytes_by_process();
  const auto own = bytes.find(*number_);
  if (own == bytes.end() || own->second <= earlier_bytes_[*number_]) return std::nullopt;
  return DriverCount{cuda_uuid(index_) + "/" + std::to_string(*number_),
                     own->second - earlier_bytes_[*number_]};
}

struct CudaHold::State {
  std::chrono::duration<double> limit;
  std::binary_semaphore released{0};
  std::atomic<bool> has_given_way = false;
};

CudaHold::CudaHold(std::chrono::duration<double> limit) : state_(std::make_shared<State>(limit)) {
  // The driver calls it on a thread of its own, perhaps after this object has gone.
  using Share = std::shared_ptr<State>;
  void (*const wait)(void*) = [](void* data) {
    const std::unique_ptr<Share> share(static_cast<Share*>(data));
    State& state = **share;
    state.has_given_way = !state.released.try_acquire_for(state.limit);
  };
  auto share = std::make_unique<Share>(state_);
  void* const default_stream = nullptr;
  check(driver().call("cuLaunchHostFunc", default_stream, wait, share.get()));
  std::ignore = share.release();
}

CudaHold::~CudaHold() { state_->released.release(); }

bool CudaHold::has_given_way() const { return state_->has_given_way; }

std::string cuda_driver_version() {
  int version = 0;  // 1000 * major + 10 * minor
  check(driver().call("cuDriverGetVersion", &version));
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace shardprof
