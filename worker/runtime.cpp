#include "worker/runtime.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <sstream>

#include "common/error.hpp"
#include "worker/device.hpp"
#include "worker/memory.hpp"

namespace shardprof {

void prime_runtime() {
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
  return {.libtorch = TORCH_VERSION,
          .threads = at::get_num_threads(),
          .device = open_device(request.device)->id().str()};
}

}  // namespace shardprof
