#pragma once

#include <string>
#include <vector>

#include "orchestrator/commands/commands.hpp"

namespace shardprof {

/// The arguments after the program's name. Throws `UsageError`.
Command parse_command_line(const std::vector<std::string>& arguments);

}  // namespace shardprof
