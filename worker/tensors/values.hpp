// LibTorch's values: their types, and the tensors within any nesting of tuples, lists and dicts.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/ScalarType.h>
#include <functional>
#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

/// As Python prints it: "torch.float32".
std::string dtype_name(c10::ScalarType type);

/// Takes any of Python's names, with or without "torch.".
c10::ScalarType parse_dtype(const std::string& name);

// The tensors within a TorchScript value, through any nesting of tuples, lists, dicts and objects.

/// In order of appearance; undefined tensors are left out.
std::vector<at::Tensor> tensors_in(const c10::IValue& value);

/// The value with each tensor replaced. Containers are copied; objects are changed in place.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

bool can_have_gradient(const at::Tensor& tensor);
/// The same memory, outside any graph. Each tensor still tells whether it wants a gradient.
c10::IValue detached(const c10::IValue& value);
/// For values that stand in for a layer's outputs in training: all that can have one want one.
c10::IValue wanting_gradients(const c10::IValue& value);

TensorInfo describe(const at::Tensor& tensor);
std::vector<TensorInfo> describe_tensors(const c10::IValue& value);

}  // namespace shardprof
