#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <string>
#include <vector>

namespace shardprof {

/// The arrays of a .npz or .npy file in the order of `parameters`, matched by name, else by order.
/// A parameter that gets none has an undefined tensor. `notes` is told of arrays left unused.
std::vector<at::Tensor> read_input_file(const std::string& path,
                                        c10::ArrayRef<c10::Argument> parameters,
                                        std::vector<std::string>& notes);

}  // namespace shardprof
