#include "worker/runtimes/torchscript/script/computation.hpp"

#include <torch/csrc/jit/ir/constants.h>

#include "common/hasher.hpp"
#include "worker/runtimes/torchscript/script/flat_model.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"

namespace shardprof {
namespace {

class ComputationHasher {
 public:
  explicit ComputationHasher(const FlatModel& model) : model_(model) {
    add_block(*model.graph->block());
  }

  std::string hex() const {
    return hasher_.hex() + std::string(trains_ ? 1 : 0, msg::HashComputations::trained_mark);
  }

 private:
  void add_held(const c10::IValue& value) {
    if (value.isModule()) return;
    const std::vector<at::Tensor> parts = stored_parts(value);
    if (parts.empty()) hasher_.add(c10::str(value));
    if (value.isTensor()) hasher_.add(value.toTensor().toString());
    for (const at::Tensor& part : parts) {
      hasher_.add(c10::str(part.scalar_type(), part.sizes(), part.strides(), part.requires_grad()));
      trains_ = trains_ || part.requires_grad();
      // A trace keeps numbers, such as sizes, in these.
      if (part.dim() == 0 && !part.is_floating_point()) hasher_.add(c10::str(part));
    }
  }

  /// Values are numbered as they are met, so the order of constants and attributes does not count.
  void add_value(const jit::Value* value) {
    const jit::Node* source = value->node();
    if (source->kind() == c10::prim::Constant) {
      add_held(jit::toIValue(value).value_or(c10::IValue()));
      return;
    }
    const auto [entry, is_new] = numbers_.try_emplace(value, numbers_.size());
    const auto attribute = model_.attributes.find(source);
    if (is_new && attribute != model_.attributes.end()) add_held(attribute->second.value);
    hasher_.add(std::to_string(entry->second));
  }

  void add_block(const jit::Block& block) {
    for (const jit::Value* input : block.inputs()) add_value(input);
    for (const jit::Node* node : block.nodes()) {
      const bool reads = node->kind() == c10::prim::GetAttr && model_.attributes.contains(node);
      if (reads || node->kind() == c10::prim::Constant) continue;
      hasher_.add(node->kind().toQualString());
      if (node->hasAttribute(c10::attr::name)) hasher_.add(node->s(c10::attr::name));
      if (node->hasAttribute(c10::attr::Subgraph))
        hasher_.add(node->g(c10::attr::Subgraph)->toString(/*print_source_locations=*/false));
      for (const jit::Value* input : node->inputs()) add_value(input);
      for (const jit::Block* inner : node->blocks()) add_block(*inner);
      for (const jit::Value* output : node->outputs()) add_value(output);
    }
    hasher_.add("return");
    for (const jit::Value* output : block.outputs()) add_value(output);
  }

  const FlatModel& model_;
  Hasher hasher_;
  bool trains_ = false;
  std::unordered_map<const jit::Value*, std::size_t> numbers_;
};

}  // namespace

std::string hash_computation(const jit::Module& module) {
  return ComputationHasher(flatten(module)).hex();
}

}  // namespace shardprof
