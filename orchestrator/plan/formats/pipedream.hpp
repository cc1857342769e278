#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// PipeDream's graph.txt has a node for the input and one per layer, then the edges that chain
/// them.
void write_pipedream_graph(const Results& results, const std::string& file, Console& console);

}  // namespace shardprof
