// The tables that explain rows. Each is empty if the results have nothing for it.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

std::string hot_paths_table(const std::string& title,
                            const std::map<std::string, double>& seconds_by_kind,
                            const std::string& dtype, const Style& style);

/// The hot paths, and the operators that take longest over all the layers.
std::string model_operators_table(const Results& results, const Style& style);
std::string row_operators_table(const Results& results, const Style& style);
std::string memory_phases_table(const Results& results, const Style& style);
std::string tensors_table(const Results& results, const Style& style);

}  // namespace shardprof
