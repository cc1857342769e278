// A shard of TorchScript files, one per layer.
#include <torch/csrc/jit/passes/inliner.h>

#include "common/error.hpp"
#include "worker/arguments.hpp"
#include "worker/error_text.hpp"
#include "worker/graph_walk.hpp"
#include "worker/inspect/module_marks.hpp"
#include "worker/retarget.hpp"
#include "worker/script_file.hpp"
#include "worker/shard.hpp"
#include "worker/tied_loader.hpp"
#include "worker/weights.hpp"

namespace shardprof {
namespace {

namespace jit = torch::jit;

/// Raising and warning count as side effects to the compiler, but are only checks of arguments.
bool leaves_a_trace(const jit::Node& node) {
  return node.kind() != c10::prim::RaiseException && node.kind() != c10::aten::warn &&
         node.hasSideEffects();
}

class ScriptShard final : public Shard {
 public:
  explicit ScriptShard(const std::vector<msg::LayerFile>& files) : first_layer_(files.at(0).layer) {
    TiedLoader loader;
    for (const msg::LayerFile& file : files) {
      jit::Module& module = modules_.emplace_back(loader.load(file));
      paths_.push_back(file.path);
      methods_.push_back(module.get_method("forward"));
      set_eval_mode(module);
    }
  }

  c10::IValue forward(c10::IValue value) override {
    for (std::size_t i = 0; i < methods_.size(); ++i) {
      try {
        std::vector<c10::IValue> arguments =
            bind_arguments(methods_[i].function().getSchema(), value);
        value = c10::IValue();  // lets the layer free an input as soon as it is done with it
        value = methods_[i](std::move(arguments));
      } catch (const std::exception& error) {
        if (methods_.size() == 1) throw;
        throw Error(c10::str("in layer ", first_layer_ + i, ", ", cause_of(error)));
      }
    }
    return value;
  }

  std::uint64_t weights_bytes() const override { return shardprof::weights_bytes(modules_); }

  void move_to(c10::Device device) override { retarget(modules_, device, methods_); }

  bool has_side_effects() const override {
    bool found = false;
    for (const jit::Method& method : methods_) {
      const std::shared_ptr<jit::Graph> graph = method.graph()->copy();
      jit::Inline(*graph);
      for_each_node(graph->block(), [&](const jit::Node* node) { found |= leaves_a_trace(*node); });
    }
    return found;
  }

  std::vector<at::Tensor> tensors() const override {
    std::vector<at::Tensor> all;
    for (const jit::Module& module : modules_) {
      std::ranges::copy(weights_of(module), std::back_inserter(all));
    }
    return all;
  }

  std::vector<at::Tensor> parameters() const override {
    std::vector<at::Tensor> all;
    for (const jit::Module& module : modules_) {
      for (const at::Tensor& parameter : module.parameters()) all.push_back(parameter);
    }
    return all;
  }

  void mark_modules() override {
    for (std::size_t i = 0; i < modules_.size(); ++i) {
      try {
        methods_[i] = with_module_marks(modules_[i], read_record(paths_[i], owners_record));
      } catch (const std::exception&) {
        continue;  // its operators then name no module
      }
    }
  }

 private:
  int first_layer_;
  std::vector<std::string> paths_;
  std::vector<jit::Module> modules_;
  std::vector<jit::Method> methods_;
};

}  // namespace

std::unique_ptr<Shard> load_shard(const std::vector<msg::LayerFile>& files) {
  return std::make_unique<ScriptShard>(files);
}

}  // namespace shardprof
