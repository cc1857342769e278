#include "worker/cuda_driver.hpp"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "common/error.hpp"

namespace shardprof {
namespace {

void* driver() {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_LAZY);
  return library;
}

/// Returns the driver's status, which is 0 for success.
template <typename... Arguments>
int call(const char* name, Arguments... arguments) {
  void* function = driver() != nullptr ? ::dlsym(driver(), name) : nullptr;
  if (function == nullptr) throw Error(std::string("the NVIDIA driver lacks ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

std::string status_text(int status) {
  const char* text = nullptr;
  call("cuGetErrorString", status, &text);
  return text != nullptr ? text : "error " + std::to_string(status);
}

void check(int status) {
  if (status != 0) throw Error("the NVIDIA driver says: " + status_text(status));
}

std::string device_text(const char* function, int index) {
  int device = 0;
  check(call("cuDeviceGet", &device, index));
  std::array<char, 256> name{};
  check(call(function, name.data(), static_cast<int>(name.size() - 1), device));
  return name.data();
}

}  // namespace

std::string cuda_obstacle() {
  if (driver() == nullptr) return "no NVIDIA driver is installed (libcuda.so.1); install one";
  const int status = call("cuInit", 0U);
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
  check(call("cuDriverGetVersion", &version));
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace shardprof
