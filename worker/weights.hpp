#pragma once

#include <torch/csrc/jit/api/module.h>

#include <cstdint>
#include <string>
#include <vector>

namespace shardprof {

/// Every tensor that the module holds: parameters, buffers, other attributes, the contents of
/// packed quantized weights, and constants in its code other than scalars.
std::vector<at::Tensor> weights_of(const torch::jit::Module& module);

/// A storage that several tensors or modules view counts once.
std::uint64_t weights_bytes(const std::vector<torch::jit::Module>& modules);

/// The floating-point type that most of the weights' bytes have; empty if there is none.
std::string weights_dtype(const torch::jit::Module& module);

}  // namespace shardprof
