// The tensors within a TorchScript value, through any nesting of tuples, lists, dicts and objects.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

/// In order of appearance; undefined tensors are left out.
std::vector<at::Tensor> tensors_in(const c10::IValue& value);

/// The value with each tensor replaced. Containers are copied; objects are changed in place.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

TensorInfo describe(const at::Tensor& tensor);
std::vector<TensorInfo> describe_tensors(const c10::IValue& value);

}  // namespace shardprof
