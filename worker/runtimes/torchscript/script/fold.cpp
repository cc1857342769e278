#include "worker/runtimes/torchscript/script/fold.hpp"

#include <algorithm>
#include <torch/csrc/jit/ir/constants.h>

namespace shardprof {
namespace {

namespace aten = c10::aten;
namespace jit = torch::jit;
namespace prim = c10::prim;
using Values = std::vector<jit::Value*>;

bool is_none(const jit::Value* value) { return value->type()->kind() == c10::TypeKind::NoneType; }

std::optional<Values> fold_tuple_access(const jit::Node* node, const Values& inputs) {
  if (inputs[0]->node()->kind() != prim::TupleConstruct) return std::nullopt;
  Values items = inputs[0]->node()->inputs().vec();
  if (node->kind() == prim::TupleUnpack) return items;
  const std::optional<std::int64_t> index = jit::constant_as<std::int64_t>(inputs[1]);
  const std::int64_t count = std::ssize(items);
  if (!index || *index < -count || *index >= count) return std::nullopt;
  return Values{items[(*index + count) % count]};
}

/// Inlining narrows an Optional parameter to the type of its argument, which decides `x is None`.
std::optional<Values> fold_none_test(const jit::Node* node, const Values& inputs,
                                     jit::Graph& graph) {
  if (!is_none(inputs[0]) && !is_none(inputs[1])) return std::nullopt;
  const jit::Value* other = inputs[is_none(inputs[0]) ? 1 : 0];
  if (!is_none(other) && c10::NoneType::get()->isSubtypeOf(*other->type())) return std::nullopt;
  return Values{graph.insertConstant(is_none(other) == (node->kind() == aten::__is__))};
}

std::optional<Values> run(const jit::Node* node, const Values& inputs, jit::Graph& graph,
                          const KnownValue& known) {
  if (node->outputs().size() != 1 || !is_pure(node)) return std::nullopt;
  // A container could be changed later, and a tensor is work that the profile should include.
  const c10::Type& type = *node->output()->type();
  if (!is_plain(type) || !type.containedTypes().empty()) return std::nullopt;
  jit::Stack stack;
  for (const jit::Value* input : inputs) {
    if (!is_plain(*input->type()) && !asks_for_shape(node)) return std::nullopt;
    std::optional<c10::IValue> value = known(input);
    if (!value) return std::nullopt;
    stack.push_back(std::move(*value));
  }
  if (node->schema().is_vararg()) stack.emplace_back(std::ssize(inputs));
  try {
    node->getOperation()(stack);
  } catch (const std::exception&) {
    return std::nullopt;  // it may lie on a path that is never taken
  }
  const std::optional<jit::Value*> constant = jit::tryInsertConstant(graph, stack.back());
  return constant ? std::optional(Values{*constant}) : std::nullopt;
}

}  // namespace

bool is_plain(const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::NoneType:
    case c10::TypeKind::BoolType:
    case c10::TypeKind::IntType:
    case c10::TypeKind::FloatType:
    case c10::TypeKind::ComplexType:
    case c10::TypeKind::NumberType:
    case c10::TypeKind::StringType:
    case c10::TypeKind::DeviceObjType:
    case c10::TypeKind::EnumType:
      return true;
    case c10::TypeKind::OptionalType:
    case c10::TypeKind::UnionType:
    case c10::TypeKind::TupleType:
    case c10::TypeKind::ListType:
    case c10::TypeKind::DictType:
      return std::ranges::all_of(type.containedTypes(),
                                 [](const c10::TypePtr& item) { return is_plain(*item); });
    default:
      return false;
  }
}

bool is_pure(const jit::Node* node) {
  // An operator with no inputs, such as is_grad_enabled, reads the state of the process.
  if (node->inputs().empty() || !node->blocks().empty()) return false;
  if (!node->kind().is_aten() && !node->kind().is_prim()) return false;
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && !schema->is_mutable() && !node->hasSideEffects() &&
         !node->isNondeterministic();
}

bool asks_for_shape(const jit::Node* node) {
  const c10::Symbol kind = node->kind();
  return kind == aten::size || kind == aten::dim || kind == c10::Symbol::aten("numel") ||
         kind == prim::dtype;
}

std::optional<Values> fold(const jit::Node* node, const Values& inputs, jit::Graph& graph,
                           const KnownValue& known) {
  switch (node->kind()) {
    case prim::TupleUnpack:
    case prim::TupleIndex:
      return fold_tuple_access(node, inputs);
    case aten::__is__:
    case aten::__isnot__:
      return fold_none_test(node, inputs, graph);
    case prim::unchecked_cast:
    case prim::unchecked_unwrap_optional:
      if (inputs[0]->type()->isSubtypeOf(*node->output()->type())) return inputs;
      return std::nullopt;
    default:
      return run(node, inputs, graph, known);
  }
}

}  // namespace shardprof
