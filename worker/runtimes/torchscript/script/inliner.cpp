#include "worker/runtimes/torchscript/script/inliner.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/ir/ir_views.h>
#include <tuple>

#include "common/text.hpp"
#include "worker/runtimes/torchscript/script/fold.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"

namespace shardprof {
namespace {

namespace prim = c10::prim;
using Values = std::vector<jit::Value*>;
/// What each value of the function being inlined has become.
using Scope = std::unordered_map<const jit::Value*, jit::Value*>;

/// Loops of the model's own code.
using Loops = std::set<const jit::Node*>;

/// A longer loop steps through time rather than through layers, and would swell the graph.
constexpr std::int64_t most_unrolled_trips = 512;

/// Equal for two tensors that are one weight. Loading a file keeps storages shared, not tensors.
auto view_key(const at::Tensor& tensor) {
  const bool strided = tensor.has_storage();
  return std::tuple(contents_of(tensor), tensor.scalar_type(), tensor.sizes().vec(),
                    strided ? tensor.strides().vec() : std::vector<std::int64_t>{},
                    strided ? tensor.storage_offset() : 0);
}
using ViewKey = decltype(view_key(at::Tensor()));

std::string child_path(const std::string& parent, const std::string& name) {
  return parent.empty() ? name : parent + "." + name;
}

Attribute attribute_of(const Attribute& owner, const std::string& name) {
  return {child_path(owner.path, name), owner.value.toObjectRef().getAttr(name)};
}

bool holds_tensors(const c10::IValue& value) {
  if (!value.isModule()) return value.isTensor() || value.isCustomClass();
  return std::ranges::any_of(value.toObjectRef().slots(), holds_tensors);
}

bool is_no_grad(const jit::Value* context) {
  const c10::ClassTypePtr type = context->type()->cast<c10::ClassType>();
  return type && type->name()->name() == "no_grad" &&
         type->name()->prefix().starts_with("__torch__.torch.autograd");
}

bool calls_a_module(jit::Block* block) {
  bool found = false;
  for_each_node(block, [&](const jit::Node* node) {
    found = found || (node->kind() == prim::CallMethod && node->input(0)->type()->is_module());
  });
  return found;
}

/// An early `return` or `break` compiles to a value that only some paths set.
bool may_be_unset(const jit::Value* value) {
  const jit::Node* node = value->node();
  if (node->kind() != prim::If) {
    const auto unset = [](const jit::Value* v) { return v->node()->kind() == prim::Uninitialized; };
    return unset(value) || (node->kind() == prim::Loop && unset(node->input(value->offset() + 2)));
  }
  const auto raises = [](const jit::Node* inner) { return inner->kind() == prim::RaiseException; };
  return std::ranges::any_of(node->blocks(), [&](const jit::Block* branch) {
    return may_be_unset(branch->outputs()[value->offset()]) &&
           std::none_of(branch->nodes().begin(), branch->nodes().end(), raises);
  });
}

class Inliner {
 public:
  /// Leaves the loops in `rolled` as they are. If it adds one, the result is of no use.
  Inliner(const jit::Module& module, const Mutations& mutated, Loops& rolled)
      : module_(module), root_{.value = module._ivalue()}, mutated_(mutated), rolled_(rolled) {
    result_.graph = std::make_shared<jit::Graph>();
    index_weights(root_);
  }

  Inlined run() && {
    const std::shared_ptr<jit::Graph> forward = module_.get_method("forward").graph();
    result_.prologue_end = graph().insertConstant(c10::IValue())->node();
    result_.calls.push_back(
        {.call = {.type = module_.type()->name()->name()}, .before = result_.prologue_end});
    Values arguments;
    for (jit::Value* input : forward->inputs()) {
      arguments.push_back(expose_tuple(graph().addInput()->copyMetadata(input)));
    }
    Scope scope;
    graph().registerOutput(emit_block(forward->block(), arguments, scope).at(0));
    result_.calls.front().last = last_node();
    return std::move(result_);
  }

 private:
  jit::Graph& graph() const { return *result_.graph; }
  const jit::Node* last_node() const { return graph().return_node()->prev(); }
  const std::string& current_module() const { return result_.calls[current_call_].call.module; }
  bool guarded() const { return graph().insertPoint()->owningBlock() != graph().block(); }

  // Attributes

  void index_weights(const Attribute& owner) {
    const c10::ClassTypePtr type = owner.value.toObjectRef().type();
    for (std::size_t i = 0; i < type->numAttributes(); ++i) {
      const Attribute attribute = attribute_of(owner, type->getAttributeName(i));
      if (mutated_.assigned.contains(attribute.path)) continue;
      if (attribute.value.isModule()) index_weights(attribute);
      if (attribute.value.isTensor() && attribute.value.toTensor().defined()) {
        weight_paths_.emplace(view_key(attribute.value.toTensor()), attribute.path);
      }
    }
  }

  /// The attribute that the value is for as long as `forward` runs, if any.
  const Attribute* known(const jit::Value* value) const {
    if (value == graph().inputs().front()) return &root_;
    const auto found = result_.attributes.find(value->node());
    if (found == result_.attributes.end()) return nullptr;
    return mutated_.assigned.contains(found->second.path) ? nullptr : &found->second;
  }

  const Attribute* known_module(const jit::Value* value) const {
    const Attribute* attribute = known(value);
    return attribute != nullptr && attribute->value.isModule() ? attribute : nullptr;
  }

  /// Reads an attribute that is never assigned: once, at the start, where every block sees it.
  jit::Value* read(jit::Value* owner, const std::string& name) {
    jit::Value*& value = reads_[{owner, name}];
    if (value != nullptr) return value;
    const Attribute attribute = attribute_of(*known(owner), name);
    value = graph().createGetAttr(owner, name)->insertBefore(result_.prologue_end)->output();
    // The declared type may be an Optional or an interface, which would hide what is known.
    if (attribute.value.isTensor()) value->setType(c10::TensorType::get());
    if (attribute.value.isModule()) value->setType(attribute.value.type());
    result_.attributes.emplace(value->node(), attribute);
    return value;
  }

  jit::Value* emit_weight(const at::Tensor& tensor) {
    std::string& path = weight_paths_[view_key(tensor)];
    if (path.empty()) path = add_made_up_buffer(module_, tensor.detach());
    jit::Value* value = graph().inputs().front();
    for (const std::string& name : split(path, '.')) value = read(value, name);
    return value;
  }

  /// Spells the value out in constants and weights; null if it cannot be.
  jit::Value* emit_known(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) return emit_weight(value.toTensor());
    if (!value.isTuple() && !value.isList()) {
      if (value.isObject() || value.isGenericDict()) return nullptr;
      return jit::tryInsertConstant(graph(), value).value_or(nullptr);
    }
    if (mutated_.written.contains(contents_of(value))) return nullptr;
    Values items;
    for (const c10::IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      if (items.emplace_back(emit_known(item)) == nullptr) return nullptr;
    }
    if (value.isTuple()) return emit_tuple(items, value.toTupleRef().type());
    jit::Node* list = graph().insertNode(graph().createList(value.toList().elementType(), items));
    result_.constant_lists.emplace(list->output(), contents_of(value));
    return list->output();
  }

  std::optional<Values> emit_attribute(jit::Value* owner, const std::string& name) {
    const Attribute* module = known_module(owner);
    if (module == nullptr) return std::nullopt;
    const Attribute attribute = attribute_of(*module, name);
    if (mutated_.assigned.contains(attribute.path)) return std::nullopt;
    jit::Value* value = emit_known(attribute.value);
    return Values{value != nullptr ? value : expose_tuple(read(owner, name))};
  }

  /// What `fold` may assume of a value: a constant, a list of them, or a weight.
  std::optional<c10::IValue> value_of(const jit::Value* value) const {
    if (const Attribute* attribute = known(value)) {
      if (mutated_.written.contains(contents_of(attribute->value))) return std::nullopt;
      return attribute->value;
    }
    if (!result_.constant_lists.contains(value)) return jit::toIValue(value);
    c10::impl::GenericList list(value->type()->containedType(0));
    for (const jit::Value* input : value->node()->inputs()) {
      std::optional<c10::IValue> item = value_of(input);
      if (!item) return std::nullopt;
      list.push_back(std::move(*item));
    }
    return list;
  }

  // Tuples

  jit::Value* emit_tuple(const Values& items, const c10::TupleTypePtr& type) {
    return graph().insertNode(graph().createTuple(items, type->name() ? type : nullptr))->output();
  }

  /// Takes a tuple apart and rebuilds it, so that a cut sends its items rather than the tuple.
  jit::Value* expose_tuple(jit::Value* value) {
    const c10::TupleTypePtr type = value->type()->cast<c10::TupleType>();
    if (!type || guarded() || value->node()->kind() == prim::TupleConstruct) return value;
    if (may_be_unset(value)) return value;
    Values items = graph().insertNode(graph().createTupleUnpack(value))->outputs().vec();
    for (jit::Value*& item : items) item = expose_tuple(item);
    return emit_tuple(items, type);
  }

  // Calls and control flow

  std::optional<Values> emit_function(jit::Function* function, const Values& arguments) {
    const jit::GraphFunction* code = function ? jit::tryToGraphFunction(*function) : nullptr;
    if (code == nullptr) return std::nullopt;
    function->ensure_defined();
    Scope scope;
    return emit_block(code->graph()->block(), arguments, scope);
  }

  std::optional<Values> emit_method(const std::string& name, const Values& arguments) {
    const c10::ClassTypePtr type = arguments.front()->type()->cast<c10::ClassType>();
    jit::Function* method = type ? type->findMethod(name) : nullptr;
    const Attribute* module = known_module(arguments.front());
    if (module == nullptr || true_name(module->path) == current_module()) {
      return emit_function(method, arguments);
    }
    const std::size_t parent = std::exchange(current_call_, result_.calls.size());
    result_.calls.push_back({.call = {.module = true_name(module->path),
                                      .type = type->name()->name(),
                                      .parent = parent,
                                      .guarded = guarded(),
                                      .has_weights = holds_tensors(module->value)},
                             .before = last_node()});
    std::optional<Values> outputs = emit_function(method, arguments);
    result_.calls[std::exchange(current_call_, parent)].last = last_node();
    return outputs;
  }

  /// `self.layers[i]` or `self.heads[key]`.
  std::optional<Values> emit_member(jit::Value* container, const jit::Value* index) {
    const Attribute* module = known_module(container);
    const std::optional<c10::IValue> key = jit::toIValue(index);
    if (module == nullptr || !key) return std::nullopt;
    const jit::Module members = module->value.toModule();
    std::string name = key->isString() ? key->toStringRef() : "";
    if (key->isInt()) {
      const auto count = static_cast<std::int64_t>(members.children().size());
      name = std::to_string(key->toInt() + (key->toInt() < 0 ? count : 0));
    }
    return members.hasattr(name) ? emit_attribute(container, name) : std::nullopt;
  }

  std::optional<Values> unroll(jit::Node* node, const Values& inputs, Scope& scope) {
    jit::LoopView loop(node);
    const std::optional<std::int64_t> trips = jit::constant_as<std::int64_t>(inputs[0]);
    if (!trips || (loop.loopType() == jit::LoopView::For && *trips > most_unrolled_trips) ||
        !jit::constant_as<bool>(inputs[1]).has_value() || rolled_.contains(node) ||
        !calls_a_module(loop.bodyBlock())) {
      return std::nullopt;
    }
    // A body takes the trip number and returns a condition, each before the carried values.
    Values carried(inputs.begin() + 1, inputs.end());
    for (std::int64_t trip = 0; trip < *trips; ++trip) {
      const std::optional<bool> goes_on = jit::constant_as<bool>(carried.front());
      if (goes_on == false) break;
      if (!goes_on.has_value() || trip == most_unrolled_trips) {
        rolled_.insert(node);
        break;
      }
      carried.front() = graph().insertConstant(trip);
      carried = emit_block(loop.bodyBlock(), carried, scope);
    }
    return Values(carried.begin() + 1, carried.end());
  }

  /// The node's outputs, if what is known lets something better than a copy stand in for it.
  std::optional<Values> evaluate(jit::Node* node, const Values& inputs, Scope& scope) {
    switch (node->kind()) {
      case prim::Constant: {
        const c10::IValue value = jit::toIValue(node->output()).value_or(c10::IValue());
        const bool weight = value.isTensor() && value.toTensor().dim() > 0;
        jit::Value* output = weight || value.isTuple() ? emit_known(value) : nullptr;
        return output != nullptr ? std::optional(Values{output}) : std::nullopt;
      }
      case prim::GetAttr:
        return emit_attribute(inputs[0], node->s(c10::attr::name));
      case prim::ModuleContainerIndex:
        return emit_member(inputs[0], inputs[1]);
      case prim::CallMethod:
        return emit_method(node->s(c10::attr::name), inputs);
      case prim::CallFunction:
        return emit_function(inputs[0]->type()->expectRef<c10::FunctionType>().function(),
                             Values(inputs.begin() + 1, inputs.end()));
      case prim::If: {
        const std::optional<bool> condition = jit::constant_as<bool>(inputs[0]);
        if (!condition) return std::nullopt;
        return emit_block(node->blocks()[*condition ? 0 : 1], {}, scope);
      }
      case prim::Loop:
        return unroll(node, inputs, scope);
      case prim::Enter:
      case prim::Exit:
        // It could not span a cut, and changes no value. A trace forgets it too.
        if (!is_no_grad(inputs[0])) return std::nullopt;
        return Values(node->outputs().size(), graph().insertConstant(c10::IValue()));
      default:
        return fold(node, inputs, graph(),
                    [&](const jit::Value* value) { return value_of(value); });
    }
  }

  // Copying

  void copy_block(jit::Block* source, jit::Block* target, Scope& scope) {
    const jit::WithInsertPoint inside(target);
    for (jit::Value* input : source->inputs()) target->addInput()->copyMetadata(input);
    for (jit::Value* output : emit_block(source, target->inputs().vec(), scope)) {
      target->registerOutput(output);
    }
  }

  Values copy(jit::Node* source, Scope& scope) {
    const auto lookup = [&](const jit::Value* value) { return scope.at(value); };
    jit::Node* node = graph().insertNode(graph().createClone(source, lookup, false));
    // Source ranges would put the model's Python code, and paths of its machine, in every layer.
    node->setSourceRange(jit::SourceRange());
    result_.owners.emplace(node, current_module());
    for (jit::Block* block : source->blocks()) copy_block(block, node->addBlock(), scope);

    if (node->kind() == prim::ListConstruct && !mutated_.written.contains(source) &&
        is_plain(*node->output()->type())) {
      result_.constant_lists.emplace(node->output(), source);
    }
    if (node->kind() == prim::GetAttr || node->kind() == prim::SetAttr) {
      if (const Attribute* owner = known_module(node->input(0))) {
        result_.attributes.emplace(node, attribute_of(*owner, node->s(c10::attr::name)));
      }
    }
    Values outputs = node->outputs().vec();
    for (jit::Value*& output : outputs) output = expose_tuple(output);
    return outputs;
  }

  Values emit_block(jit::Block* source, const Values& arguments, Scope& scope) {
    const auto bind = [&](c10::ArrayRef<jit::Value*> names, const Values& values) {
      for (std::size_t i = 0; i < names.size(); ++i) scope[names[i]] = values.at(i);
    };
    const auto inputs_of = [&](const jit::Node* node) {
      return c10::fmap(node->inputs(), [&](const jit::Value* value) { return scope.at(value); });
    };
    bind(source->inputs(), arguments);
    for (jit::Node* node : source->nodes()) {
      const std::optional<Values> outputs = evaluate(node, inputs_of(node), scope);
      bind(node->outputs(), outputs ? *outputs : copy(node, scope));
    }
    return inputs_of(source->return_node());
  }

  jit::Module module_;
  Attribute root_;
  const Mutations& mutated_;
  Loops& rolled_;
  Inlined result_;
  std::size_t current_call_ = 0;
  std::map<ViewKey, std::string> weight_paths_;
  std::map<std::pair<const jit::Value*, std::string>, jit::Value*> reads_;
};

}  // namespace

Identity contents_of(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.has_storage()) return tensor.storage().unsafeGetStorageImpl();
    return tensor.unsafeGetTensorImpl();
  }
  const bool container = value.isList() || value.isGenericDict() || value.isTuple();
  return container || (value.isObject() && !value.isModule()) ? value.internalToPointer() : nullptr;
}

Inlined inline_forward(const jit::Module& module, const Mutations& mutated) {
  // Only unrolling a `while` shows whether its condition stays known, and that cannot be undone.
  Loops rolled;
  while (true) {
    const std::size_t known = rolled.size();
    Inlined inlined = Inliner(module, mutated, rolled).run();
    if (rolled.size() == known) return inlined;
  }
}

}  // namespace shardprof
