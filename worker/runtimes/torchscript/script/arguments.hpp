// The arguments of a module's `forward`: from the layer before, from a file, or generated.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <string>
#include <torch/csrc/jit/api/module.h>
#include <vector>

#include "worker/tensors/model_inputs.hpp"

namespace shardprof {

/// The arguments of a method, after `self`, for what the layer before returned: its items in
/// order, or by name from a dict, or the value as a whole where the method takes that.
std::vector<c10::IValue> bind_arguments(const c10::FunctionSchema& method,
                                        const c10::IValue& value);

/// Takes `file` if it is not empty, else `asked`, else `declared`, which is what the exporter or a
/// manifest says. What they leave open is taken from `declared`, from how the module uses each
/// argument, and from `model_dtype`. The result does not keep the module.
ModelInputs inputs_of(const torch::jit::Module& module, const std::string& file,
                      const std::vector<TensorSpec>& asked, const std::vector<TensorSpec>& declared,
                      const std::string& model_dtype);

}  // namespace shardprof
