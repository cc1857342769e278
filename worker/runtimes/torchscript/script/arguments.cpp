#include "worker/runtimes/torchscript/script/arguments.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/core/jit_type.h>
#include <algorithm>
#include <optional>
#include <set>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

using Arguments = std::vector<c10::IValue>;

Arguments items_of(const c10::IValue& value) {
  if (value.isTuple()) return value.toTupleRef().elements().vec();
  if (value.isList()) return value.toListRef().vec();
  if (!value.isGenericDict()) return {value};
  Arguments items;
  for (const auto& entry : value.toGenericDict()) items.push_back(entry.value());
  return items;
}

/// The value as that type, if it can be one. Each file has its own named tuple types, and tracing
/// turns lists and tuples into each other, so those are converted.
std::optional<c10::IValue> convert(const c10::IValue& value, const c10::TypePtr& type) {
  if (value.type()->isSubtypeOf(*type)) return value;
  if (const auto optional = type->cast<c10::OptionalType>()) {
    return convert(value, optional->getElementType());
  }
  if (!value.isTuple() && !value.isList()) return std::nullopt;
  const auto tuple = type->cast<c10::TupleType>();
  const auto list = type->cast<c10::ListType>();
  Arguments items = items_of(value);
  if (!list && (!tuple || tuple->elements().size() != items.size())) return std::nullopt;
  for (std::size_t i = 0; i < items.size(); ++i) {
    auto item = convert(items[i], list ? list->getElementType() : tuple->elements()[i]);
    if (!item) return std::nullopt;
    items[i] = std::move(*item);
  }
  if (tuple) return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
  c10::impl::GenericList converted(list->getElementType());
  for (c10::IValue& item : items) converted.push_back(std::move(item));
  return converted;
}

std::optional<Arguments> by_position(Parameters parameters, const Arguments& given) {
  if (given.size() > parameters.size()) return std::nullopt;
  Arguments arguments;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    auto argument =
        i < given.size() ? convert(given[i], parameters[i].type()) : parameters[i].default_value();
    if (!argument) return std::nullopt;
    arguments.push_back(std::move(*argument));
  }
  return arguments;
}

std::optional<Arguments> by_name(Parameters parameters, const c10::IValue& value) {
  if (!value.isGenericDict()) return std::nullopt;
  const c10::impl::GenericDict given = value.toGenericDict();
  if (given.keyType()->kind() != c10::TypeKind::StringType) return std::nullopt;
  Arguments ordered;
  std::size_t used = 0;
  for (const c10::Argument& parameter : parameters) {
    if (given.contains(parameter.name())) {
      ordered.push_back(given.at(parameter.name()));
      ++used;
    } else if (parameter.default_value()) {
      ordered.push_back(*parameter.default_value());
    } else {
      return std::nullopt;
    }
  }
  return used == given.size() ? by_position(parameters, ordered) : std::nullopt;
}

/// What a module's code demands of an argument that reaches a weight with its values unchanged.
struct ArgumentUse {
  std::int64_t limit = 0;                // it indexes a table of this many rows, as token ids do
  std::optional<c10::ScalarType> dtype;  // it is multiplied with weights of this type
};

namespace jit = torch::jit;
namespace aten = c10::aten;

bool is_among(const jit::Node* node, std::initializer_list<c10::Symbol> kinds) {
  return std::ranges::count(kinds, node->kind()) > 0;
}

bool only_rearranges(const jit::Node* node) {
  return is_among(
      node, {aten::view, aten::reshape, aten::flatten, aten::contiguous, aten::clone, aten::detach,
             aten::squeeze, aten::unsqueeze, aten::slice, aten::select, aten::expand, aten::t,
             aten::transpose, aten::permute, c10::prim::unchecked_cast});
}

class UseFinder {
 public:
  explicit UseFinder(const jit::Module& module) : module_(module) {}

  ArgumentUse use_of(const jit::Value* argument) && {
    follow(argument, false);
    return found_;
  }

 private:
  void follow(const jit::Value* value, bool converted) {
    if (!seen_.insert(value).second) return;
    for (const auto& [user, offset] : value->uses()) {
      const jit::Node* owner = user->owningBlock()->owningNode();
      if (user->kind() == c10::prim::Return && owner != nullptr && owner->kind() == c10::prim::If) {
        follow(owner->output(offset), converted);
      } else if (offset == 0 && (only_rearranges(user) || user->kind() == aten::to)) {
        follow(user->output(), converted || user->kind() == aten::to);
      } else {
        note_table(user, offset);
        if (!converted && offset == 0) note_product(user);
      }
    }
  }

  void note_table(const jit::Node* user, std::size_t offset) {
    std::int64_t rows = 0;
    if (offset == 1 && is_among(user, {aten::embedding, aten::embedding_bag})) {
      rows = rows_of(user->input(0));
    } else if (offset == 0 && user->kind() == aten::one_hot) {
      rows = jit::constant_as<std::int64_t>(user->input(1)).value_or(0);
    }
    if (rows > 0) found_.limit = found_.limit > 0 ? std::min(found_.limit, rows) : rows;
  }

  void note_product(const jit::Node* user) {
    if (is_among(user, {aten::linear, aten::matmul, aten::conv1d, aten::conv2d, aten::conv3d,
                        aten::_convolution})) {
      const c10::IValue weight = known_value(user->input(1));
      if (weight.isTensor()) found_.dtype = weight.toTensor().scalar_type();
    }
  }

  std::int64_t rows_of(const jit::Value* table) const {
    const c10::IValue weight = known_value(table);
    return weight.isTensor() && weight.toTensor().dim() > 0 ? weight.toTensor().size(0) : 0;
  }

  /// None unless it is a constant or an attribute.
  c10::IValue known_value(const jit::Value* value) const {
    const jit::Node* node = value->node();
    if (value == value->owningGraph()->inputs()[0]) return module_._ivalue();
    if (node->kind() != c10::prim::GetAttr) return jit::toIValue(value).value_or(c10::IValue());
    const c10::IValue owner = known_value(node->input());
    return owner.isObject() ? owner.toObjectRef().getAttr(node->s(c10::attr::name)) : c10::IValue();
  }

  const jit::Module& module_;
  std::set<const jit::Value*> seen_;
  ArgumentUse found_;
};

/// One for each argument of `forward` after `self`.
std::vector<ArgumentUse> find_argument_uses(const jit::Module& module) {
  const std::shared_ptr<jit::Graph> graph = module.get_method("forward").graph()->copy();
  jit::Inline(*graph);
  std::vector<ArgumentUse> uses;
  for (const jit::Value* argument : graph->inputs().slice(1)) {
    uses.push_back(UseFinder(module).use_of(argument));
  }
  return uses;
}

/// The name, type and limit of each tensor argument, as far as the module or `declared` gives them.
std::vector<TensorSpec> known_inputs(const torch::jit::Module& module, Parameters parameters,
                                     std::vector<TensorSpec> declared) {
  const std::vector<ArgumentUse> uses = find_argument_uses(module);
  std::size_t count = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!takes_tensor(parameters[i])) continue;
    if (declared.size() < ++count) declared.emplace_back();
    TensorSpec& spec = declared[count - 1];
    if (spec.name.empty()) spec.name = parameters[i].name();
    if (spec.limit == 0) spec.limit = uses[i].limit;
    if (spec.dtype.empty() && uses[i].limit > 0) spec.dtype = dtype_name(at::kLong);
    if (spec.dtype.empty() && uses[i].dtype) spec.dtype = dtype_name(*uses[i].dtype);
  }
  return declared;
}

}  // namespace

Arguments bind_arguments(const c10::FunctionSchema& method, const c10::IValue& value) {
  const Parameters parameters = Parameters(method.arguments()).slice(1);
  if (auto arguments = by_position(parameters, {value})) return std::move(*arguments);
  if (auto arguments = by_name(parameters, value)) return std::move(*arguments);
  const Arguments items = items_of(value);
  if (auto arguments = by_position(parameters, items)) return std::move(*arguments);

  const auto declared = [](const c10::Argument& parameter) {
    return parameter.name() + ": " + parameter.type()->annotation_str();
  };
  const auto type_of = [](const c10::IValue& item) { return item.type()->annotation_str(); };
  throw Error("forward takes (" + join(parameters, ", ", declared) + ") but is given (" +
              join(items, ", ", type_of) + "); " +
              (takes_a_dict(parameters) ? "give --inputs with an array for each key"
                                        : "give -s once per tensor") +
              ", or wrap the layer in one that takes these");
}

ModelInputs inputs_of(const torch::jit::Module& module, const std::string& file,
                      const std::vector<TensorSpec>& asked, const std::vector<TensorSpec>& declared,
                      const std::string& model_dtype) {
  if (file.empty() && asked.empty() && declared.empty()) return {};
  const Parameters parameters =
      Parameters(module.get_method("forward").function().getSchema().arguments()).slice(1);
  return {parameters, known_inputs(module, parameters, declared), file,
          asked.empty() ? declared : asked, model_dtype};
}

}  // namespace shardprof
