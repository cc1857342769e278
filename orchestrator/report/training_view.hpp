// The terminal's table of results of training.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

std::string training_layers_table(const Results& results, const Style& style);

}  // namespace shardprof
