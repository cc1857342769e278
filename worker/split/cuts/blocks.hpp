// Finds a model's blocks from how its modules nest, what they compute and how data flows.
//
// A block is a module that does some work and has a sibling like it, one feeding the other. That
// leaves out attention heads and experts, which run side by side. Such a module that is itself
// little but blocks is a stage, and those blocks count instead.
#pragma once

#include <vector>

#include "worker/split/cuts/residuals.hpp"

namespace shardprof {

struct Block {
  Span span;
  std::string module;  // empty in a model with no modules
};

/// In order and without overlap. Where nothing repeats, modules with residual connections count.
std::vector<Block> find_blocks(const Outline& outline, const Residuals& residuals);

}  // namespace shardprof
