#pragma once

#include "common/manifest.hpp"
#include "worker/split/cuts/blocks.hpp"

namespace shardprof {

/// One for each of the layers, which cover the steps in order and have those names.
std::vector<Structure> find_structure(const Outline& outline, const std::vector<Block>& blocks,
                                      const std::vector<Span>& layers,
                                      const std::vector<std::string>& names);

}  // namespace shardprof
