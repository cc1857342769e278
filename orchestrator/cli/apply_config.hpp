#pragma once

#include <string>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace shardprof {

/// Sets the options of a parsed command from a config file, but for those that the command line
/// has set or contradicts. Throws `UsageError`.
void apply_config(CLI::App& command, const std::string& path);

}  // namespace shardprof
