// The commands that run under mpirun. Every rank calls one, with a console for messages about its
// own host. Each returns the exit status, or throws.
#pragma once

#include "orchestrator/commands/commands.hpp"

namespace shardprof::fleet {

int run_on_ranks(const FleetCommand& command, Console& console);
int run_on_ranks(const VerifyCommand& command, Console& console);

}  // namespace shardprof::fleet
