#include "worker/model_inputs.hpp"

#include <ATen/ops/arange.h>

#include "common/error.hpp"
#include "worker/argument_use.hpp"
#include "worker/dtypes.hpp"
#include "worker/input_file.hpp"
#include "worker/inputs.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

using Parameters = c10::ArrayRef<c10::Argument>;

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
    return !dim.per_sample && dim.size == size;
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

ModelInputs::ModelInputs(const torch::jit::Module& module, const std::string& file,
                         const std::vector<TensorSpec>& asked,
                         const std::vector<TensorSpec>& declared, const std::string& model_dtype) {
  if (file.empty() && asked.empty() && declared.empty()) return;
  const Parameters parameters =
      Parameters(module.get_method("forward").function().getSchema().arguments()).slice(1);
  const std::vector<TensorSpec> known = known_inputs(module, parameters, declared);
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
  }
}

void ModelInputs::read(const std::string& file, Parameters parameters,
                       const std::vector<TensorSpec>& known) {
  const std::vector<at::Tensor> arrays = read_input_file(file, parameters, notes_);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const bool has_parameter = arrays.size() == parameters.size();
    c10::IValue& value =
        from_file_.emplace_back(has_parameter ? argument_for(parameters[i], arrays[i]) : arrays[i]);
    if (!value.isTensor()) continue;
    // By name, since an optional argument before it may have been left out.
    const auto named =
        std::ranges::find(known, has_parameter ? parameters[i].name() : "", &TensorSpec::name);
    TensorSpec wanted = specs_.size() < known.size() ? known[specs_.size()] : TensorSpec{};
    if (has_parameter && named != known.end()) wanted = *named;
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

std::vector<c10::IValue> ModelInputs::at(std::int64_t batch_size) const {
  if (from_file_.empty()) return make_inputs(specs_, batch_size);
  const at::Tensor samples = at::arange(batch_size).remainder(file_batch_size_);
  std::vector<c10::IValue> values;
  auto spec = specs_.begin();
  for (const c10::IValue& value : from_file_) {
    values.push_back(value);
    if (!value.isTensor()) continue;
    const bool batched = !spec->dims.empty() && spec->dims[0].per_sample;
    const at::Tensor& tensor = value.toTensor();
    values.back() = batched && batch_size != file_batch_size_ ? tensor.index_select(0, samples)
                                                              : tensor.clone();
    ++spec;
  }
  return values;
}

}  // namespace shardprof
