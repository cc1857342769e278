#include "worker/runtimes/torchscript/script/retarget.hpp"

#include <ATen/ops/_cudnn_rnn_flatten_weight.h>
#include <ATen/ops/cudnn_is_acceptable.h>
#include <map>
#include <set>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/tensors/values.hpp"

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

bool names_the_cpu(const jit::Node& node) {
  const c10::IValue name = *jit::toIValue(node.inputs().empty() ? node.output() : node.input(0));
  return (name.isDevice() ? name.toDevice() : c10::Device(name.toStringRef())).is_cpu();
}

/// Whether the model's author wrote `.to("cpu")` there. A trace records the tensor's type as well,
/// and does so too for `.to(other.device)`, which means no device in particular.
bool is_written_move(const jit::Use& use) {
  return use.user->kind() == c10::aten::to && use.offset == 1 && use.user->input(2)->mustBeNone();
}

/// It refuses lengths that are anywhere else.
void keep_lengths_on_cpu(jit::Node* pack) {
  const jit::WithInsertPoint before(pack);
  pack->replaceInput(1, pack->owningGraph()->insert(c10::Symbol::aten("cpu"), {pack->input(1)}));
}

bool has_tensor_type(const jit::Value* value) {
  return value->type()->isSubtypeOf(*c10::TensorType::get()) ||
         value->type()->isSubtypeOf(*c10::ListType::ofTensors());
}

bool moves_to_cpu(const jit::Node& node) {
  if (node.kind() == c10::Symbol::aten("cpu")) return true;
  return node.kind() == c10::aten::to && names_a_device(*node.input(1)->node()) &&
         names_the_cpu(*node.input(1)->node());
}

/// Code that goes on after `.cpu()` expects the tensors that it makes to be there too, but by now
/// they are made on the device. That is a guess, which is undone where a result meets other data.
void bring_made_tensors_to_cpu(jit::Graph& graph, c10::Device device) {
  using Set = std::set<const jit::Value*>;
  Set on_cpu;
  Set made;     // from no input and no weight
  Set guessed;  // those on the CPU that a made tensor went into
  for_each_node(graph.block(), [&](jit::Node* node) {
    const auto operands = c10::filter(node->inputs(), has_tensor_type);
    const auto count_in = [&](const Set& values) {
      return std::ranges::count_if(operands, [&](auto* one) { return values.contains(one); });
    };
    const auto mark = [&](Set& values) {
      values.insert(node->outputs().begin(), node->outputs().end());
    };
    const auto move = [&](const Set& values, c10::Device to) {
      const jit::WithInsertPoint before(node);
      const bool writes_first = node->maybeSchema() != nullptr && node->schema().is_mutable();
      for (jit::Value* operand : operands) {
        if (!values.contains(operand) || !operand->type()->cast<c10::TensorType>()) continue;
        if (writes_first && operand == node->input(0)) continue;
        node->replaceInputWith(operand, graph.insert(c10::aten::to, {operand, to}));
      }
    };
    const bool picks_device = std::ranges::any_of(node->inputs(), [](const jit::Value* input) {
      return input->type()->kind() == c10::TypeKind::DeviceObjType;
    });
    if (moves_to_cpu(*node)) {
      mark(on_cpu);
    } else if (count_in(made) == std::ssize(operands)) {
      const bool makes = node->kind().is_aten() || node->kind() == c10::prim::Constant;
      if (makes || !operands.empty()) mark(made);
    } else if (count_in(made) + count_in(on_cpu) < std::ssize(operands)) {
      move(guessed, device);
    } else if (!picks_device) {
      if (count_in(made) + count_in(guessed) > 0) mark(guessed);
      move(made, c10::kCPU);
      mark(on_cpu);
    }
  });
}

void retarget_code(jit::Graph& graph, c10::Device device, const MoveTensor& move) {
  jit::Inline(graph);
  std::vector<jit::Node*> replaced;
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->hasAttribute(c10::attr::Subgraph)) jit::Inline(*node->g(c10::attr::Subgraph));
    if (node->kind() == c10::aten::_pack_padded_sequence && !device.is_cpu()) {
      keep_lengths_on_cpu(node);
    } else if (node->kind() == c10::Symbol::aten("cuda")) {
      const jit::WithInsertPoint before(node);
      node->output()->replaceAllUsesWith(
          node->owningGraph()->insert(c10::aten::to, {node->input(), device}));
      replaced.push_back(node);
    } else if (names_a_device(*node)) {
      const jit::WithInsertPoint before(node);
      jit::Value* target = node->owningGraph()->insertConstant(device);
      for (const jit::Use& use : jit::use_list(node->output()->uses())) {
        if (is_written_move(use) && names_the_cpu(*node)) continue;
        use.user->replaceInput(use.offset, target);
      }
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
  std::ranges::for_each(replaced, &jit::Node::destroy);
  if (!device.is_cpu()) bring_made_tensors_to_cpu(graph, device);
}

/// Of a constant, an attribute or a list of those; None for what only a pass would tell.
c10::IValue value_before_pass(const jit::Value* value, const jit::Module& module) {
  const jit::Node* node = value->node();
  if (value == node->owningGraph()->inputs().at(0)) return module._ivalue();
  if (node->kind() == c10::prim::GetAttr) {
    const c10::IValue owner = value_before_pass(node->input(), module);
    return owner.isObject() ? owner.toObjectRef().getAttr(node->s(c10::attr::name)) : c10::IValue();
  }
  if (node->kind() != c10::prim::ListConstruct) return jit::toIValue(value).value_or(c10::IValue());
  return c10::ivalue::Tuple::create(c10::fmap(
      node->inputs(), [&](const jit::Value* item) { return value_before_pass(item, module); }));
}

/// As `nn.RNNBase.flatten_parameters` does after a move, or cuDNN would copy them on every call.
void flatten_recurrent_weights(const jit::Node& node, const jit::Module& module) {
  struct Cell {
    std::int64_t cudnn_mode;
    std::int64_t gates;
  };
  static const std::map<c10::Symbol, Cell> cells{{c10::aten::rnn_relu, {0, 1}},
                                                 {c10::aten::rnn_tanh, {1, 1}},
                                                 {c10::aten::lstm, {2, 4}},
                                                 {c10::aten::gru, {3, 3}}};
  const auto cell = cells.find(node.kind());
  if (cell == cells.end()) return;
  const auto argument = [&](const char* name) {
    return value_before_pass(node.namedInput(name), module);
  };
  const std::vector<at::Tensor> weights = tensors_in(argument("params"));
  const c10::IValue layers = argument("num_layers");
  const c10::IValue bidirectional = argument("bidirectional");
  const jit::Node* list = node.namedInput("params")->node();
  const bool has_all =
      list->kind() != c10::prim::ListConstruct || list->inputs().size() == weights.size();
  if (weights.empty() || !has_all || !layers.isInt() || !bidirectional.isBool() ||
      !at::cudnn_is_acceptable(weights[0])) {
    return;
  }
  const std::int64_t per_cell =
      std::ssize(weights) / layers.toInt() / (bidirectional.toBool() ? 2 : 1);
  const std::int64_t projected_size = per_cell % 2 == 1 ? weights[1].size(1) : 0;
  const c10::NoGradGuard no_autograd;
  at::_cudnn_rnn_flatten_weight(weights, per_cell, weights[0].size(1), cell->second.cudnn_mode,
                                weights[0].size(0) / cell->second.gates, projected_size,
                                layers.toInt(), /*batch_first=*/false, bidirectional.toBool());
}

}  // namespace

void retarget_to_cpu(jit::Graph& graph) {
  retarget_code(graph, c10::kCPU, [](const at::Tensor& tensor) { return tensor; });
}

void retarget(const std::vector<jit::Module>& modules, c10::Device device,
              const std::vector<jit::Method>& other_methods) {
  // The original is kept too, so that its address cannot pass to another tensor meanwhile.
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> moved;
  const MoveTensor move = [&](const at::Tensor& tensor) {
    auto& [original, copy] = moved[tensor.unsafeGetTensorImpl()];
    if (!original.defined()) {
      original = tensor;
      copy = tensor.device() == device
                 ? tensor
                 : tensor.detach().to(device).set_requires_grad(tensor.requires_grad());
    }
    return copy;
  };
  for (const jit::Module& module : modules) {
    map_tensors(module._ivalue(), move);
    for (const jit::Module& part : module.modules()) {
      for (std::size_t slot = 0; slot < part._ivalue()->slots().size(); ++slot) {
        if (part._ivalue()->getSlot(slot).isDevice()) part._ivalue()->setSlot(slot, device);
      }
    }
    jit::Graph& graph = *module.get_method("forward").graph();
    retarget_code(graph, device, move);
    if (!device.is_cuda()) continue;
    for_each_node(graph.block(),
                  [&](jit::Node* node) { flatten_recurrent_weights(*node, module); });
  }
  for (const jit::Method& method : other_methods) {
    if (method.name() != "forward") retarget_code(*method.graph(), device, move);
  }
}

}  // namespace shardprof
