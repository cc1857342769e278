#include "worker/tensors/values.hpp"

#include <string_view>

#include "common/error.hpp"

namespace shardprof {
namespace {
constexpr std::string_view prefix = "torch.";

void collect(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) tensors.push_back(value.toTensor());
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) collect(item, tensors);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect(item, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) collect(entry.value(), tensors);
  } else if (value.isObject()) {
    for (const c10::IValue& slot : value.toObjectRef().slots()) collect(slot, tensors);
  }
}

}  // namespace

std::string dtype_name(c10::ScalarType type) {
  return std::string(prefix) + std::string(c10::getDtypeNames(type).first);
}

c10::ScalarType parse_dtype(const std::string& name) {
  const std::string bare = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  const auto& known = c10::getStringToDtypeMap();
  const auto found = known.find(bare);
  if (found == known.end()) {
    throw UsageError("'" + bare + "' is not a tensor type; use one such as float32, int64 or bool");
  }
  return found->second;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  collect(value, tensors);
  return tensors;
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) {
      items.push_back(map_tensors(item, change));
    }
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isList()) {
    c10::impl::GenericList items(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) items.push_back(map_tensors(item, change));
    return items;
  }
  if (value.isGenericDict()) {
    const c10::impl::GenericDict entries = value.toGenericDict().copy();
    for (const auto& entry : entries) entry.setValue(map_tensors(entry.value(), change));
    return entries;
  }
  if (value.isObject()) {
    const auto object = value.toObject();
    for (std::size_t i = 0; i < object->slots().size(); ++i) {
      object->setSlot(i, map_tensors(object->getSlot(i), change));
    }
  }
  return value;
}

bool can_have_gradient(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex());
}

c10::IValue detached(const c10::IValue& value) {
  return map_tensors(value, [](const at::Tensor& tensor) {
    return tensor.detach().set_requires_grad(tensor.requires_grad());
  });
}

c10::IValue wanting_gradients(const c10::IValue& value) {
  return map_tensors(value, [](const at::Tensor& tensor) {
    return tensor.detach().set_requires_grad(can_have_gradient(tensor));
  });
}

TensorInfo describe(const at::Tensor& tensor) {
  return {.dtype = dtype_name(tensor.scalar_type()),
          .sizes = tensor.sizes().vec(),
          .bytes = static_cast<std::uint64_t>(tensor.numel() * tensor.element_size())};
}

std::vector<TensorInfo> describe_tensors(const c10::IValue& value) {
  std::vector<TensorInfo> infos;
  for (const at::Tensor& tensor : tensors_in(value)) infos.push_back(describe(tensor));
  return infos;
}

}  // namespace shardprof
