// The cuts of `--granularity block`.
#pragma once

#include <vector>

#include "worker/split/cuts/blocks.hpp"

namespace shardprof {

struct BlockCuts {
  Starts starts;  // some may lie within barriers
  std::vector<Block> blocks;
};

/// One layer for each block, and others for what comes before, between and after them. A model with
/// no blocks is cut at its modules, and one with no modules where little data crosses.
BlockCuts cut_at_blocks(const Outline& outline, const Residuals& residuals);

}  // namespace shardprof
