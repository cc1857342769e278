#include "worker/split/piece.hpp"

#include <torch/csrc/jit/api/compilation_unit.h>

#include <algorithm>
#include <map>

#include "common/error.hpp"

namespace shardprof {
namespace {

namespace prim = c10::prim;
using Values = std::vector<jit::Value*>;

std::shared_ptr<jit::Graph> copy_graph(const FlatModel& model, const Slice& slice) {
  auto graph = std::make_shared<jit::Graph>();
  std::unordered_map<const jit::Value*, jit::Value*> copies;
  const auto copy_of = [&](const jit::Value* value) { return copies.at(value); };
  copies[model.graph->inputs().front()] = graph->addInput("self");
  for (jit::Value* input : slice.inputs) {
    const std::string name =
        slice.first ? input->debugNameBase() : c10::str("input_", graph->inputs().size());
    copies[input] = graph->addInput(name)->setType(c10::unshapedType(input->type()));
  }
  for (jit::Node* node : slice.nodes) {
    jit::Node* copy = graph->insertNode(graph->createClone(node, copy_of));
    for (jit::Value* output : node->outputs()) copies[output] = copy->output(output->offset());
  }

  const Values outputs = c10::fmap(slice.outputs, copy_of);
  // A lone list or dict would be taken for a set of arguments, so only a tensor goes bare.
  const bool bare =
      slice.last || (outputs.size() == 1 && outputs[0]->type()->cast<c10::TensorType>());
  graph->registerOutput(bare ? outputs[0]
                             : graph->insertNode(graph->createTuple(outputs))->output());
  return graph;
}

c10::FunctionSchema schema_of(const FlatModel& model, const Slice& slice, const jit::Graph& graph) {
  std::vector<c10::Argument> arguments;
  for (const jit::Value* input : graph.inputs()) {
    arguments.emplace_back(input->debugNameBase(), input->type());
  }
  if (slice.first) {  // keeps the default values
    const auto& declared = model.module.get_method("forward").function().getSchema().arguments();
    std::ranges::copy(c10::ArrayRef(declared).slice(1), arguments.begin() + 1);
  }
  const c10::Argument result("", c10::unshapedType(graph.outputs().front()->type()));
  return {"forward", "", std::move(arguments), {result}};
}

/// A use of a module other than to read or set an attribute, such as handing it to prim::fork.
const jit::Node* opaque_use(const Values& module) {
  for (const jit::Value* value : module) {
    for (const jit::Use& use : value->uses()) {
      const c10::Symbol kind = use.user->kind();
      if (use.offset > 0 || (kind != prim::GetAttr && kind != prim::SetAttr)) return use.user;
    }
  }
  return nullptr;
}

/// Builds a tree of modules with no code, shaped like the model's but with only what a graph uses.
class Pruner {
 public:
  explicit Pruner(const FlatModel& model) : mutated_(model.mutated) {}

  /// `uses` stand for `source` in the graph, and take the type of the result.
  jit::Module prune(const jit::Module& source, const Values& uses) {
    const std::string class_name = parts_ == 0 ? "Layer" : c10::str("Part", parts_);
    ++parts_;
    jit::Module target(c10::QualifiedName("__torch__." + class_name), unit_);
    target.register_attribute("training", c10::BoolType::get(), false);

    std::map<std::size_t, std::vector<jit::Node*>> accesses;  // by slot, to keep the model's order
    for (jit::Value* value : uses) {
      value->setType(target.type());
      for (const jit::Use& use : value->uses()) {
        accesses[source.type()->getAttributeSlot(use.user->s(c10::attr::name))].push_back(use.user);
      }
    }
    for (const auto& [slot, nodes] : accesses) keep(source, slot, nodes, target);
    return target;
  }

 private:
  void keep(const jit::Module& source, std::size_t slot, const std::vector<jit::Node*>& accesses,
            jit::Module& target) {
    const c10::ClassType& type = *source.type();
    const std::string& name = type.getAttributeName(slot);
    const c10::IValue value = source.attr(name);
    Values reads;
    for (jit::Node* node : accesses) {
      if (node->kind() == prim::GetAttr) reads.push_back(node->output());
    }
    const bool assigned = reads.size() < accesses.size();
    if (value.isModule() && !assigned && opaque_use(reads) == nullptr) {
      target.register_module(name, prune(value.toModule(), reads));
      return;
    }
    target.register_attribute(name, assigned ? type.getAttribute(slot) : reads.front()->type(),
                              value.isTensor() ? compact(value.toTensor()) : value,
                              type.is_parameter(slot), type.is_buffer(slot));
  }

  /// Saving a view writes its whole storage. One that changes must go on sharing it, though.
  at::Tensor compact(const at::Tensor& tensor) const {
    const auto shares = [&](const MutatedAttribute& other) {
      return other.value.isTensor() && other.value.toTensor().is_alias_of(tensor);
    };
    if (!tensor.has_storage() || tensor.storage().nbytes() <= tensor.nbytes() ||
        std::ranges::any_of(mutated_, shares)) {
      return tensor;
    }
    return tensor.detach().clone().requires_grad_(tensor.requires_grad());
  }

  std::shared_ptr<jit::CompilationUnit> unit_ = std::make_shared<jit::CompilationUnit>();
  const std::vector<MutatedAttribute>& mutated_;
  int parts_ = 0;
};

}  // namespace

jit::Module build_piece(const FlatModel& model, const Slice& slice) {
  const std::shared_ptr<jit::Graph> graph = copy_graph(model, slice);
  const Values self = {graph->inputs().front()};
  if (const jit::Node* user = opaque_use(self)) {
    throw Error(c10::str("forward hands the whole model to ", user->kind().toQualString(),
                         ", so no layer could do without it; move that code into a submodule"));
  }
  jit::Module piece = Pruner(model).prune(model.module, self);
  jit::Function* forward = piece._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*piece.type()->name(), "forward"), graph);
  forward->setSchema(schema_of(model, slice, *graph));
  piece.type()->addMethod(forward);
  return piece;
}

}  // namespace shardprof
