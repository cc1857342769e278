#include "worker/retarget.hpp"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <map>

#include "worker/graph_walk.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

namespace jit = torch::jit;
using MoveTensor = std::function<at::Tensor(const at::Tensor&)>;

/// Saved code spells a device as `torch.device("cpu")`, a call with constant arguments.
bool names_a_device(const jit::Node& node) {
  if (node.kind() != c10::prim::Constant && node.kind() != c10::aten::device) return false;
  return node.output()->type()->kind() == c10::TypeKind::DeviceObjType &&
         std::ranges::all_of(node.inputs(), [](const jit::Value* input) {
           return input->node()->kind() == c10::prim::Constant;
         });
}

void retarget_code(jit::Graph& graph, c10::Device device, const MoveTensor& move) {
  jit::Inline(graph);
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->hasAttribute(c10::attr::Subgraph)) jit::Inline(*node->g(c10::attr::Subgraph));
    if (names_a_device(*node)) {
      const jit::WithInsertPoint before(node);
      node->output()->replaceAllUsesWith(node->owningGraph()->insertConstant(device));
    } else if (node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value)) {
      const jit::AttributeKind kind = node->kindOf(c10::attr::value);
      if (kind == jit::AttributeKind::ival) {
        node->ival_(c10::attr::value, map_tensors(node->ival(c10::attr::value), move));
      } else if (kind == jit::AttributeKind::t && node->t(c10::attr::value).dim() > 0) {
        // A scalar stays on the CPU, where operators of every device take it without a transfer.
        node->t_(c10::attr::value, move(node->t(c10::attr::value)));
        node->output()->inferTypeFrom(node->t(c10::attr::value));
      }
    }
  });
}

}  // namespace

void retarget(const std::vector<jit::Module>& modules, c10::Device device,
              const std::vector<jit::Method>& other_methods) {
  // The original is kept too, so that its address cannot pass to another tensor meanwhile.
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> moved;
  const MoveTensor move = [&](const at::Tensor& tensor) {
    auto& [original, copy] = moved[tensor.unsafeGetTensorImpl()];
    if (!original.defined()) {
      original = tensor;
      copy = tensor.to(device);
    }
    return copy;
  };
  for (const jit::Module& module : modules) {
    map_tensors(module._ivalue(), move);
    retarget_code(*module.get_method("forward").graph(), device, move);
  }
  for (const jit::Method& method : other_methods) {
    if (method.name() != "forward") retarget_code(*method.graph(), device, move);
  }
}

}  // namespace shardprof
