// The command line of both programs, shardprof and shardprof-fleet.
#pragma once

#include "orchestrator/fleet/fleet.hpp"

namespace shardprof::cli {

/// What a command is run with. Only shardprof-fleet links MPI, so `main` says how to reach ranks.
struct Context {
  Console& console;
  std::function<decltype(fleet::profile_fleet)> profile_fleet;
  std::function<decltype(fleet::verify_on_fleet)> verify_on_fleet;
};

/// Takes the arguments after the program's name. Returns the exit status, or throws.
int run_command(const std::vector<std::string>& arguments, const Context& context);

}  // namespace shardprof::cli
