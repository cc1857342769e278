#include "worker/runtime.hpp"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <caffe2/core/common.h>
#include <dlfcn.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/codegen/fuser/interface.h>
#include <torch/csrc/jit/passes/tensorexpr_fuser.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <array>
#include <sstream>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/device.hpp"
#include "worker/host_allocator.hpp"
#include "worker/memory.hpp"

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

/// Fused kernels are code that eager PyTorch does not run. With the newer fuser off, the older one
/// would take its place.
void turn_fusers_off() {
  torch::jit::setTensorExprFuserEnabled(false);
  torch::jit::overrideCanFuseOnCPU(false);
  torch::jit::overrideCanFuseOnGPU(false);
}

}  // namespace

void prime_runtime() {
  install_host_allocator();
  turn_fusers_off();
  torch::jit::Module inner("Inner");
  inner.register_parameter("weight", at::empty({2, 2}), /*is_buffer=*/false);
  inner.define(R"(
    def forward(self, x: Tensor, scale: Optional[float] = None) -> Tuple[Tensor, List[int]]:
        if scale is not None:
            x = x * scale
        for _ in range(x.size(0)):
            x = torch.linear(x, self.weight).view([-1, 2]).to(torch.device("cpu"))
        return x, x.size()
  )");
  torch::jit::Module outer("Outer");
  outer.register_module("inner", inner);
  outer.define(R"(
    def forward(self, x):
        return self.inner.forward(x)

    def reshape(self, x):
        return x.view([-1, x.size(0)])
  )");
  std::stringstream file;
  outer.save(file);
  const torch::jit::Module loaded = torch::jit::load(file, c10::Device(c10::kCPU));

  // The compiler builds its tables during the first passes. A view computes nothing, so it needs
  // no threads.
  constexpr int passes_to_optimise = 3;
  for (int i = 0; i < passes_to_optimise; ++i) loaded.get_method("reshape")({at::empty({2})});
}

void set_up_runtime(const msg::Setup& request) {
  volunteer_for_oom_kill();
  for (const std::string& path : request.libraries) {
    // Never closed: the operators that it registers must outlive every module.
    if (::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
      throw Error(std::string("cannot load the library ") + ::dlerror());
    }
  }
  if (!request.libraries.empty()) prime_runtime();  // enters their operators in the registry
  if (request.threads > 0) at::set_num_threads(request.threads);
}

msg::Runtime describe_runtime(const msg::DescribeRuntime& request) {
  const std::unique_ptr<Device> device = open_device(request.device);
  prime_runtime();  // again, since a forked process has yet to page in the code that loads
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
