#pragma once

#include <string>

#include "orchestrator/base/files.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

constexpr int results_format_version = 1;

/// Takes our files of any released version, and PipeEdge's. Throws `BadValue`.
Results parse_results(const std::string& text);
Results read_results(const fs::path& path);

yaml::Node results_to_yaml(const Results& results);

}  // namespace shardprof
