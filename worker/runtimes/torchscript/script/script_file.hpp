// TorchScript archives, and the weights and code of the modules in them.
#pragma once

#include <cstdint>
#include <string>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>
#include <vector>

#include "common/hasher.hpp"
#include "common/messages.hpp"
#include "worker/runtimes/torchscript/script/script_weights.hpp"

namespace shardprof {

/// Visits every node, those in branches, loops and subgraphs too. `visit` may insert nodes.
template <typename Visit>
void for_each_node(torch::jit::Block* block, const Visit& visit) {
  for (torch::jit::Node* node : block->nodes()) {
    visit(node);
    for (torch::jit::Block* inner : node->blocks()) for_each_node(inner, visit);
    if (node->hasAttribute(c10::attr::Subgraph)) {
      for_each_node(node->g(c10::attr::Subgraph)->block(), visit);
    }
  }
}

bool is_script(const std::string& path);

/// Loads onto the CPU, wherever the module was saved from. It has a `forward`.
torch::jit::Module load_script(const std::string& path, Weights weights,
                               torch::jit::ExtraFilesMap* extra = nullptr);

/// Unlike `Module::train`, it also takes frozen modules, which have no mode.
void set_mode(const torch::jit::Module& module, bool trains);

/// Adds the archive's weights and code, but not what differs between two saves of one model: the
/// file's own name, and debug records, which hold paths of the machine that traced it.
void hash_script(const std::string& path, Hasher& hasher);

/// Of a layer that `split` has written: the module that each operator came from. The hash leaves it
/// out, as it changes no result.
constexpr const char* owners_record = "shardprof_owners";

/// From the exporter, and passed on to each layer: a line "OPERATOR PATH" for each operator that a
/// library defines. The hash leaves it out, as it has paths of one machine.
constexpr const char* libraries_record = "shardprof_libraries";

/// Loads those that are at their paths, unless their operators are known. False if it loads none.
bool load_named_libraries(const std::string& path);

/// One of the file's extra records; empty if it has none of that name.
std::string read_record(const std::string& path, const std::string& name);

/// Every tensor that the module holds: parameters, buffers, other attributes, the contents of
/// packed quantized weights, and constants in its code other than scalars.
std::vector<at::Tensor> weights_of(const torch::jit::Module& module);

/// A storage that several tensors or modules view counts once.
std::uint64_t weights_bytes(const std::vector<torch::jit::Module>& modules);

/// The dense tensors that store a tensor of any layout, or the packed weights of an operator.
std::vector<at::Tensor> stored_parts(const c10::IValue& value);
/// Of those.
std::uint64_t stored_bytes(const c10::IValue& value);

msg::WeightTypes weight_types(const torch::jit::Module& module);

}  // namespace shardprof
