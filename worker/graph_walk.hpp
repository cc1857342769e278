#pragma once

#include <torch/csrc/jit/ir/ir.h>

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

}  // namespace shardprof
