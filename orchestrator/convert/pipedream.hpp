#pragma once

#include "orchestrator/results/results.hpp"

namespace shardprof {

/// PipeDream's graph.txt: a node for the input and one per layer, then the edges that chain them.
std::string pipedream_graph(const Results& whole);

}  // namespace shardprof
