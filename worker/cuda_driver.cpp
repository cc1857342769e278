#include "worker/cuda_driver.hpp"

#include <array>
#include <cstdlib>

#include "common/optional_library.hpp"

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

}  // namespace

std::string cuda_obstacle() {
  if (!driver().is_installed()) return "no NVIDIA driver is installed (libcuda.so.1); install one";
  const int status = driver().call("cuInit", 0U);
  if (status == 0) return "";
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return "the NVIDIA driver says: " + status_text(status) +
         (visible != nullptr ? std::string("; check CUDA_VISIBLE_DEVICES='") + visible + "'"
                             : "; check nvidia-smi");
}

std::string cuda_device_name(int index) { return device_text("cuDeviceGetName", index); }

std::string cuda_bus_id(int index) { return device_text("cuDeviceGetPCIBusId", index); }

std::string cuda_driver_version() {
  int version = 0;  // 1000 * major + 10 * minor
  check(driver().call("cuDriverGetVersion", &version));
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace shardprof
