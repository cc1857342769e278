// The consumers of plans run in Python, which takes more memory than a worker does.
#pragma once

#include "orchestrator/scenario/scenario.hpp"

namespace shardprof {

/// Measures the scenario's consumer on this machine, and makes that the runtime's memory on the CPU
/// hosts that state none. Returns a note that says so; empty if it changed nothing.
std::string allow_for_python(Scenario& scenario, std::vector<std::string>& warnings);

}  // namespace shardprof
