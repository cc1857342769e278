#pragma once

#include <string>
#include <torch/csrc/jit/api/module.h>

namespace shardprof {

/// A hash of the module's operators, their constants and the shapes and types of its weights. It
/// leaves out the names and the values of those.
std::string hash_computation(const torch::jit::Module& module);

}  // namespace shardprof
