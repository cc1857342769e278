#pragma once

#include <string>

#include "common/child_state.hpp"
#include "orchestrator/process/child.hpp"

namespace shardprof {

struct ProgramResult {
  ChildState state;
  std::string output;  // its stdout; its stderr is ours
};

/// Runs it to its end. On `Interrupted`, it and whatever it started are killed.
ProgramResult run_program(Launch launch);

}  // namespace shardprof
