#pragma once

#include <torch/csrc/jit/api/module.h>
#include <vector>

namespace shardprof {

/// Moves the modules' tensors to `device`, tied ones once, and makes `forward` create its tensors
/// there too: tracing bakes the device that it ran on into the code. What the code itself
/// sends to the CPU still goes there. Call it before the first pass.
void retarget(const std::vector<torch::jit::Module>& modules, c10::Device device,
              const std::vector<torch::jit::Method>& other_methods = {});

/// The same for the code alone, whose tensors are already on the CPU.
void retarget_to_cpu(torch::jit::Graph& graph);

}  // namespace shardprof
