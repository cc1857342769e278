#include "worker/measure/setup.hpp"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <array>
#include <caffe2/core/common.h>
#include <dlfcn.h>
#include <sstream>
#include <torch/version.h>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/device/device.hpp"
#include "worker/device/host_memory.hpp"

namespace shardprof {
namespace {

/// The library that matrix products call, with its version where it tells.
std::string blas_name() {
  if (void* mkl = ::dlsym(RTLD_DEFAULT, "MKL_Get_Version_String")) {
    std::array<char, 256> text{};
    reinterpret_cast<void (*)(char*, int)>(mkl)(text.data(), text.size() - 1);
    return trim(text.data());
  }
  if (void* openblas = ::dlsym(RTLD_DEFAULT, "openblas_get_config")) {
    return reinterpret_cast<const char* (*)()>(openblas)();
  }
  return caffe2::GetBuildOptions().at("BLAS_INFO");
}

}  // namespace

void set_up_process(const msg::Setup& request, const std::function<void()>& prime) {
  volunteer_for_oom_kill();
  for (const std::string& path : request.libraries) {
    // Never closed: the operators that it registers must outlive every module.
    if (::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
      throw Error(std::string("cannot load the library ") + ::dlerror());
    }
  }
  if (!request.libraries.empty()) prime();  // enters their operators in the registry
  if (request.threads > 0) at::set_num_threads(request.threads);
}

msg::RuntimeInfo describe_runtime(const msg::DescribeRuntime& request,
                                  const std::function<void()>& prime) {
  const std::unique_ptr<Device> device = open_device(request.device);
  prime();  // again, since a forked process has yet to page in the code that loads
  compute_a_little(*device);
  return {.libtorch = TORCH_VERSION,
          .blas = blas_name(),
          .cpu_capability = at::get_cpu_capability(),
          .threads = at::get_num_threads(),
          .device = device->id().str(),
          .resident_bytes = settled_resident_bytes(),
          .accelerator = device->describe()};
}

}  // namespace shardprof
