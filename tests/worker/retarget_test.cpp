#include "worker/runtimes/torchscript/script/retarget.hpp"

#include <ATen/ops/ones.h>
#include <gmock/gmock.h>
#include <sstream>
#include <torch/csrc/jit/serialization/import.h>

#include "worker/runtimes/torchscript/script/script_file.hpp"

namespace shardprof {
namespace {

namespace jit = torch::jit;

jit::Module saved_and_loaded(const jit::Module& module) {
  std::stringstream file;
  module.save(file);
  return jit::load(file);
}

// The meta device stands in for an accelerator: mixing it with the CPU fails in the same way.
const c10::Device other_device(c10::kMeta);

TEST(Retarget, RewritesDevicesThatASubmoduleNames) {
  jit::Module inner("Inner");
  inner.define(R"(
    def forward(self, x):
        if x.size(0) > 1:
            return torch.ones([x.size(0)], device=torch.device("cpu"))
        return x
  )");
  jit::Module outer("Outer");
  outer.register_module("inner", inner);
  outer.define("def forward(self, x):\n    return self.inner.forward(x)\n");
  jit::Module module = saved_and_loaded(outer);

  retarget({module}, other_device);

  EXPECT_EQ(module.forward({at::ones({3}, other_device)}).toTensor().device(), other_device);
}

TEST(Retarget, RunsOnTheCpuWhatWasTracedOnAGpu) {
  jit::Module traced("Traced");
  traced.define(R"(
    def forward(self, x):
        return x + torch.ones([x.size(0)], device=torch.device("cuda:0"))
  )");
  jit::Module module = saved_and_loaded(traced);

  retarget({module}, c10::kCPU);

  EXPECT_EQ(module.forward({at::ones({3})}).toTensor().sum().item<float>(), 6);
}

TEST(Retarget, KeepsAMoveToTheCpuThatTheAuthorWrote) {
  jit::Module written("Written");
  written.define("def forward(self, x):\n    return x.to(\"cpu\")\n");
  jit::Module module = saved_and_loaded(written);

  retarget({module}, other_device);

  EXPECT_TRUE(module.forward({at::ones({3})}).toTensor().is_cpu());
}

TEST(Retarget, MovesTensorConstantsAndPlainAttributes) {
  jit::Module module("Holder");
  module.register_attribute("tables", c10::ListType::ofTensors(),
                            c10::List<at::Tensor>({at::ones({3})}));
  module.define("def forward(self, x):\n    return x, self.tables[0]\n");
  jit::Graph& graph = *module.get_method("forward").graph();
  const jit::WithInsertPoint start(*graph.nodes().begin());
  graph.inputs()[1]->replaceAllUsesWith(graph.insertConstant(at::ones({3})));

  retarget({module}, other_device);

  const c10::IValue output = module.forward({at::ones({1})});
  EXPECT_EQ(output.toTupleRef().elements()[0].toTensor().device(), other_device);
  EXPECT_EQ(output.toTupleRef().elements()[1].toTensor().device(), other_device);
}

TEST(Retarget, KeepsTiedWeightsTied) {
  const at::Tensor weight = at::ones({10});
  std::vector<jit::Module> modules;
  for (const char* name : {"First", "Second"}) {
    modules.emplace_back(name).register_parameter("weight", weight, false);
    modules.back().define("def forward(self, x):\n    return x * self.weight\n");
  }

  retarget(modules, other_device);

  EXPECT_EQ(modules[1].attr("weight").toTensor().device(), other_device);
  EXPECT_EQ(weights_bytes(modules), 40);
}

}  // namespace
}  // namespace shardprof
