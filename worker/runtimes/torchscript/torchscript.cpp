#include "worker/runtimes/torchscript/torchscript.hpp"

#include <ATen/ops/empty.h>
#include <sstream>
#include <torch/csrc/jit/codegen/fuser/interface.h>
#include <torch/csrc/jit/passes/tensorexpr_fuser.h>
#include <torch/csrc/jit/serialization/import.h>

#include "worker/runtimes/torchscript/script/arguments.hpp"
#include "worker/runtimes/torchscript/script/computation.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/runtimes/torchscript/script/script_shard.hpp"
#include "worker/runtimes/torchscript/split/split.hpp"

namespace shardprof {
namespace {

/// Fused kernels are code that eager PyTorch does not run. With the newer fuser off, the older one
/// would take its place.
void turn_fusers_off() {
  torch::jit::setTensorExprFuserEnabled(false);
  torch::jit::overrideCanFuseOnCPU(false);
  torch::jit::overrideCanFuseOnGPU(false);
}

void prime_compiler() {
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

class TorchScript final : public Runtime {
 public:
  void prime() const override { prime_compiler(); }
  bool recognises(const std::string& path) const override { return is_script(path); }
  void hash(const std::string& path, Hasher& hasher) const override { hash_script(path, hasher); }
  std::string hash_computation(const std::string& path) const override {
    return shardprof::hash_computation(load_script(path, Weights::unread));
  }
  void embed_weights(const msg::EmbedWeights& request) const override {
    shardprof::embed_weights(request.path, request.output);
  }
  bool load_libraries(const std::string& path) const override { return load_named_libraries(path); }
  msg::WeightTypes weight_types(const std::string& path) const override {
    return shardprof::weight_types(load_script(path, Weights::unread));
  }
  std::unique_ptr<Shard> load(const std::vector<msg::LayerFile>& files) const override {
    return load_script_shard(files);
  }
  void join(const msg::JoinLayers& request) const override { join_scripts(request); }
  Manifest split(const msg::Split& request) const override { return split_model(request); }
  msg::ModuleTree list_modules(const msg::ListModules& request) const override {
    return shardprof::list_modules(request);
  }

  c10::IValue make_inputs(const msg::MakeInputs& request, msg::MadeInputs& reply) const override {
    return inputs_of(load_script(request.layer_path, Weights::unread), request.file, request.specs,
                     request.declared, request.model_dtype)
        .make(request, reply);
  }
};

}  // namespace

const Runtime& torchscript_runtime() {
  static const TorchScript runtime;
  return runtime;
}

}  // namespace shardprof
