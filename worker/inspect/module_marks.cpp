#include "worker/inspect/module_marks.hpp"

#include <ATen/record_function.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "worker/split/owners.hpp"

namespace shardprof {
namespace {

c10::Symbol mark_operator() {
  static const jit::RegisterOperators registered({jit::Operator(
      "shardprof::mark(str name) -> ()",
      [](jit::Stack& stack) {
        const std::string name = jit::pop(stack).toStringRef();
        RECORD_USER_SCOPE(name);
      },
      c10::AliasAnalysisKind::CONSERVATIVE)});
  return c10::Symbol::fromQualString("shardprof::mark");
}

void add_marks(const FlatModel& model, jit::Block* block) {
  std::optional<std::string> marked;
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) {
      add_marks(model, inner);
      marked.reset();
    }
    if (node->kind().is_prim()) continue;
    const auto found = model.owners.find(node);
    const std::string owner = found != model.owners.end() ? true_name(found->second) : "";
    if (std::exchange(marked, owner) == owner) continue;
    const jit::WithInsertPoint here(node);
    jit::Value* name = model.graph->insertConstant(std::string(mark_prefix) + owner);
    model.graph->insertNode(model.graph->create(mark_operator(), {name}, /*num_outputs=*/0));
  }
}

}  // namespace

jit::Method with_module_marks(const jit::Module& module, const std::string& listed_owners) {
  FlatModel model = flatten(module);
  if (!listed_owners.empty()) restore_owners(model, listed_owners);
  add_marks(model, model.graph->block());
  jit::Function* marked = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*module.type()->name(), "forward_with_marks"), model.graph);
  marked->setSchema(module.get_method("forward").function().getSchema());
  return {module._ivalue(), marked};
}

}  // namespace shardprof
