#include "worker/tensors/model_inputs.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <algorithm>
#include <numeric>

#include "common/array_file.hpp"
#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {

bool takes_a_dict(Parameters parameters) {
  return !parameters.empty() &&
         *parameters[0].type() ==
             *c10::DictType::create(c10::StringType::get(), c10::TensorType::get());
}

bool takes_tensor(const c10::Argument& parameter) {
  return c10::TensorType::get()->isSubtypeOf(*parameter.type());
}

namespace {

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

ModelInputs::ModelInputs(Parameters parameters, const std::vector<TensorSpec>& known,
                         const std::string& file, std::vector<TensorSpec> specs,
                         const std::string& model_dtype) {
  is_dict_ = takes_a_dict(parameters);
  if (!file.empty()) {
    read(file, parameters, known);
    return;
  }
  specs_ = std::move(specs);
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

c10::IValue ModelInputs::make(const msg::MakeInputs& request, msg::MadeInputs& reply) const {
  reply.specs = specs_;
  reply.batch_size = request.file.empty() ? request.workload.batch : file_batch_size_;
  reply.notes = notes_;
  return c10::ivalue::Tuple::create(at(reply.batch_size));
}

}  // namespace shardprof
