#include "worker/weights.hpp"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <map>

#include "worker/dtypes.hpp"
#include "worker/graph_walk.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

/// What `value` holds: a C++ object shows its tensors only in the state that it would save.
std::vector<at::Tensor> held_by(const c10::IValue& value) {
  if (value.isCustomClass()) {
    if (auto* get_state = value.toObjectRef().type()->findMethod("__getstate__")) {
      return tensors_in((*get_state)({value}));
    }
  }
  return tensors_in(value);
}

void add_constants(const torch::jit::Module& module, std::vector<at::Tensor>& weights) {
  for (const torch::jit::Method& method : module.get_methods()) {
    for_each_node(method.graph()->block(), [&](torch::jit::Node* node) {
      if (node->kind() != c10::prim::Constant) return;
      for (const at::Tensor& tensor : held_by(toIValue(node->output()).value_or(c10::IValue()))) {
        if (tensor.dim() > 0) weights.push_back(tensor);
      }
    });
  }
}

/// The dense tensors that store it.
std::vector<at::Tensor> parts_of(const at::Tensor& tensor) {
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    case at::kMkldnn:
      return {tensor.to_dense()};
    default:
      return {tensor};
  }
}

}  // namespace

std::vector<at::Tensor> weights_of(const torch::jit::Module& module) {
  std::vector<at::Tensor> weights;
  for (const torch::jit::Module& part : module.modules()) {
    for (const c10::IValue& slot : part._ivalue()->slots()) {
      if (!slot.isModule()) std::ranges::copy(held_by(slot), std::back_inserter(weights));
    }
    add_constants(part, weights);
  }
  return weights;
}

std::uint64_t weights_bytes(const std::vector<torch::jit::Module>& modules) {
  // Holding each storage keeps its address from passing to a later temporary.
  std::map<const c10::StorageImpl*, c10::Storage> storages;
  for (const torch::jit::Module& module : modules) {
    for (const at::Tensor& weight : weights_of(module)) {
      for (const at::Tensor& part : parts_of(weight)) {
        storages.emplace(part.storage().unsafeGetStorageImpl(), part.storage());
      }
    }
  }
  std::uint64_t bytes = 0;
  for (const auto& [address, storage] : storages) bytes += storage.nbytes();
  return bytes;
}

std::string weights_dtype(const torch::jit::Module& module) {
  std::map<c10::ScalarType, std::uint64_t> bytes;
  for (const at::Tensor& weight : weights_of(module)) {
    if (weight.is_floating_point()) bytes[weight.scalar_type()] += describe(weight).bytes;
  }
  const auto most = std::ranges::max_element(bytes, {}, [](const auto& of) { return of.second; });
  return most == bytes.end() ? "" : dtype_name(most->first);
}

}  // namespace shardprof
