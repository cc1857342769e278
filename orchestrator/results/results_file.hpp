#pragma once

#include <string>

#include "orchestrator/base/files.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Format 2 adds generation. Other results are still written in format 1, which older releases
/// read.
constexpr int results_format_version = 2;

/// Takes our files of any released version, and PipeEdge's. Throws `BadValue`.
Results parse_results(const std::string& text);
/// With the file's name in errors and warnings.
Results parse_results_of(const std::string& name, const std::string& text);
Results read_results(const fs::path& path);
/// Only `layers` and the device, and only of a long file that starts with them.
Results read_results_start(const fs::path& path);

yaml::Node results_to_yaml(const Results& results);

}  // namespace shardprof
