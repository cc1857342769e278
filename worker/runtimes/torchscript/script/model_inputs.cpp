#include "worker/runtimes/torchscript/script/model_inputs.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "common/array_file.hpp"
#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

using Parameters = c10::ArrayRef<c10::Argument>;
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

struct Array {
  std::string name;
  at::Tensor tensor;
};

std::vector<Array> read_tensors(const std::string& path) {
  std::vector<Array> arrays;
  read_arrays(path, [&](const std::string& name, const NpyHeader& header) {
    Shape sizes = header.tensor.sizes;
    Shape axes(sizes.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (header.fortran_order) {
      std::ranges::reverse(sizes);
      std::ranges::reverse(axes);
    }
    const at::Tensor stored = at::empty(sizes, parse_dtype(header.tensor.dtype));
    arrays.push_back({name, stored.permute(axes)});
    return std::span(static_cast<char*>(stored.data_ptr()), stored.nbytes());
  });
  // The order in the file is an accident of saving, and must not change the times.
  for (Array& array : arrays) array.tensor = array.tensor.contiguous();
  return arrays;
}

/// NumPy calls arrays that were saved without a name arr_0, arr_1 and so on.
bool is_named(const Array& array) { return !array.name.empty() && !array.name.starts_with("arr_"); }

bool takes_a_sequence(c10::ArrayRef<c10::Argument> parameters) {
  if (parameters.empty()) return false;
  const c10::TypeKind kind = parameters[0].type()->kind();
  return kind == c10::TypeKind::TupleType || kind == c10::TypeKind::ListType;
}

bool takes_a_dict(Parameters parameters) {
  return !parameters.empty() &&
         *parameters[0].type() ==
             *c10::DictType::create(c10::StringType::get(), c10::TensorType::get());
}

/// The arrays of a .npz or .npy file in the order of `parameters`, matched by name, else by order.
/// A parameter that gets none has an undefined tensor. `notes` is told of arrays left unused.
std::vector<at::Tensor> match_arrays(const std::vector<Array>& arrays, const std::string& path,
                                     c10::ArrayRef<c10::Argument> parameters,
                                     std::vector<std::string>& notes) {
  if (takes_a_sequence(parameters) || takes_a_dict(parameters))
    return c10::fmap(arrays, [](const Array& array) { return array.tensor; });

  std::vector<at::Tensor> matched(parameters.size());
  const auto lacks_one = [&] {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!matched[i].defined() && !parameters[i].default_value()) return true;
    }
    return false;
  };
  std::vector<Array> rest;
  for (const Array& array : arrays) {
    const auto* parameter = std::ranges::find(parameters, array.name, &c10::Argument::name);
    if (parameter == parameters.end()) {
      rest.push_back(array);
    } else {
      matched[parameter - parameters.begin()] = array.tensor;
    }
  }
  // A tokenizer's file often has more than the model takes.
  if (rest.size() < arrays.size() && !lacks_one() && std::ranges::all_of(rest, is_named)) {
    if (!rest.empty()) {
      notes.push_back(c10::str("forward has no argument for ",
                               join(rest, ", ", std::mem_fn(&Array::name)), " of ", path,
                               ", so it is left out; if the model takes it, name it as its "
                               "argument, and export the model with this file as --inputs"));
    }
    return matched;
  }
  auto next = rest.begin();
  for (at::Tensor& tensor : matched) {
    if (!tensor.defined() && next != rest.end()) tensor = (next++)->tensor;
  }
  if (next == rest.end() && !lacks_one()) return matched;
  const auto label = [](const Array& array) {
    return array.name.empty() ? "one array" : array.name;
  };
  throw Error(c10::str("forward takes (", join(parameters, ", ", std::mem_fn(&c10::Argument::name)),
                       ") but ", path, " has (", join(arrays, ", ", label),
                       "); save one array per argument, under its name"));
}

at::Tensor make_tensor(const TensorSpec& spec, const Shape& sizes, const at::Generator& random) {
  const c10::ScalarType type = spec.dtype.empty() ? at::kFloat : parse_dtype(spec.dtype);
  if (c10::isComplexType(type)) return at::randn(sizes, random, at::kComplexFloat).to(type);
  if (c10::isFloatingType(type)) return at::randn(sizes, random, at::kFloat).to(type);
  const std::int64_t limit = type == at::kBool ? 2 : spec.limit;
  return limit > 0 ? at::randint(limit, sizes, random, at::kLong).to(type) : at::ones(sizes, type);
}

/// One tensor per spec, the same on every call. Floats are normal, bools even odds, and integers
/// uniform below their limit; without a limit they are ones, which suit both an index and a mask.
std::vector<c10::IValue> make_inputs(const std::vector<TensorSpec>& specs,
                                     std::int64_t batch_size) {
  const at::Generator random = at::detail::createCPUGenerator(0);
  std::vector<c10::IValue> inputs;
  inputs.reserve(specs.size());
  for (const TensorSpec& spec : specs) {
    check_tensor_size(spec, {.batch = batch_size});
    inputs.emplace_back(make_tensor(spec, sizes_at(spec, {.batch = batch_size}), random));
  }
  return inputs;
}

bool takes_tensor(const c10::Argument& parameter) {
  return c10::TensorType::get()->isSubtypeOf(*parameter.type());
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

/// NumPy defaults to float64 and has no bfloat16, so a file's type is often not the one meant.
at::Tensor converted(const at::Tensor& tensor, const TensorSpec& known,
                     std::vector<std::string>& notes) {
  if (known.dtype.empty()) return tensor;
  const c10::ScalarType from = tensor.scalar_type();
  const c10::ScalarType to = parse_dtype(known.dtype);
  const bool same_kind = c10::isFloatingType(from)
                             ? c10::isFloatingType(to)
                             : c10::isIntegralType(from, false) && to == at::kLong;
  if (from == to || !same_kind) return tensor;
  notes.push_back(c10::str("the input ", known.name, " is converted from ", dtype_name(from),
                           " to ", dtype_name(to), ", which the model takes"));
  return tensor.to(to);
}

void check_range(const at::Tensor& tensor, const TensorSpec& known, const std::string& file) {
  if (known.limit == 0 || tensor.scalar_type() != at::kLong || tensor.numel() == 0) return;
  const auto least = tensor.min().item<std::int64_t>();
  const auto most = tensor.max().item<std::int64_t>();
  if (least >= 0 && most < known.limit) return;
  throw Error(c10::str(known.name, " in ", file, " runs from ", least, " to ", most,
                       ", but the model takes 0 to ", known.limit - 1, "; use its own tokenizer"));
}

/// Whether `known` has the tensor's shape with no batch in it.
bool is_declared_whole(const at::Tensor& tensor, const TensorSpec& known) {
  return std::ranges::equal(known.dims, tensor.sizes(), [](const Dim& dim, std::int64_t size) {
    return !dim.follows_batch() && dim.size == size;
  });
}

/// A number where the parameter takes one, and its default where there is no array.
c10::IValue argument_for(const c10::Argument& parameter, const at::Tensor& array) {
  if (!array.defined()) return *parameter.default_value();
  if (takes_tensor(parameter) || array.dim() > 0) return array;
  if (c10::FloatType::get()->isSubtypeOf(*parameter.type())) return array.item<double>();
  return array.item();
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

ModelInputs::ModelInputs(const torch::jit::Module& module, const std::string& file,
                         const std::vector<TensorSpec>& asked,
                         const std::vector<TensorSpec>& declared, const std::string& model_dtype) {
  if (file.empty() && asked.empty() && declared.empty()) return;
  const Parameters parameters =
      Parameters(module.get_method("forward").function().getSchema().arguments()).slice(1);
  const std::vector<TensorSpec> known = known_inputs(module, parameters, declared);
  is_dict_ = takes_a_dict(parameters);
  if (!file.empty()) {
    read(file, parameters, known);
    return;
  }
  specs_ = asked.empty() ? declared : asked;
  for (std::size_t i = 0; i < specs_.size(); ++i) {
    TensorSpec& spec = specs_[i];
    if (i < known.size()) fill_in(spec, known[i]);
    if (spec.dtype.empty()) spec.dtype = model_dtype;
    spec.dtype = dtype_name(spec.dtype.empty() ? at::kFloat : parse_dtype(spec.dtype));
    is_dict_ = is_dict_ && !spec.name.empty();
  }
}

void ModelInputs::read(const std::string& file, Parameters parameters,
                       const std::vector<TensorSpec>& known) {
  const std::vector<Array> in_file = read_tensors(file);
  const std::vector<at::Tensor> arrays = match_arrays(in_file, file, parameters, notes_);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const bool has_parameter = !is_dict_ && arrays.size() == parameters.size();
    c10::IValue& value =
        from_file_.emplace_back(has_parameter ? argument_for(parameters[i], arrays[i]) : arrays[i]);
    if (!value.isTensor()) continue;
    // By name, since an optional argument before it may have been left out.
    const std::string name = has_parameter ? parameters[i].name() : is_dict_ ? in_file[i].name : "";
    const auto named = std::ranges::find(known, name, &TensorSpec::name);
    TensorSpec wanted =
        specs_.size() < known.size() && !is_dict_ ? known[specs_.size()] : TensorSpec{.name = name};
    if (!name.empty() && named != known.end()) wanted = *named;
    value = converted(value.toTensor(), wanted, notes_);
    const at::Tensor& tensor = value.toTensor();
    check_range(tensor, wanted, file);
    const bool whole = file_batch_size_ > 0 && is_declared_whole(tensor, wanted);
    if (file_batch_size_ == 0 && tensor.dim() > 0) file_batch_size_ = tensor.size(0);
    fill_in(specs_.emplace_back(spec_of(describe(tensor), whole ? 0 : file_batch_size_)), wanted);
  }
  if (file_batch_size_ == 0) {
    throw Error(file + " has no samples; the first dimension of its arrays is the batch");
  }
}

std::vector<c10::IValue> ModelInputs::as_arguments(std::vector<c10::IValue> values) const {
  if (!is_dict_) return values;
  c10::Dict<std::string, at::Tensor> dict;
  for (std::size_t i = 0; i < values.size(); ++i) dict.insert(specs_[i].name, values[i].toTensor());
  return {dict};
}

std::vector<c10::IValue> ModelInputs::at(std::int64_t batch_size) const {
  if (from_file_.empty()) return as_arguments(make_inputs(specs_, batch_size));
  const at::Tensor samples = at::arange(batch_size).remainder(file_batch_size_);
  std::vector<c10::IValue> values;
  auto spec = specs_.begin();
  for (const c10::IValue& value : from_file_) {
    values.push_back(value);
    if (!value.isTensor()) continue;
    const bool batched = !spec->dims.empty() && spec->dims[0].follows_batch();
    const at::Tensor& tensor = value.toTensor();
    values.back() = batched && batch_size != file_batch_size_ ? tensor.index_select(0, samples)
                                                              : tensor.clone();
    ++spec;
  }
  return as_arguments(std::move(values));
}

}  // namespace shardprof
