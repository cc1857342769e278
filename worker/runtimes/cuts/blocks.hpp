// Finds a model's blocks from how its modules nest, what they compute and how data flows.
//
// A block is a module that does some work and has a sibling like it, one feeding the other. That
// leaves out attention heads and experts, which run side by side. Such a module that is itself
// little but blocks is a stage, and those blocks count instead.
#pragma once

#include <vector>

#include "worker/runtimes/cuts/outline.hpp"

namespace shardprof {

struct Block {
  Span span;
  std::string module;  // empty in a model with no modules
};

/// In order and without overlap. Where nothing repeats, modules with residual connections count.
std::vector<Block> find_blocks(const Outline& outline, const Residuals& residuals);

// The cuts of `--granularity block`.

struct BlockCuts {
  Starts starts;  // some may lie within barriers
  std::vector<Block> blocks;
};

/// One layer for each block, and others for what comes before, between and after them. A model with
/// no blocks is cut at its modules, and one with no modules where little data crosses.
BlockCuts cut_at_blocks(const Outline& outline, const Residuals& residuals);

}  // namespace shardprof
