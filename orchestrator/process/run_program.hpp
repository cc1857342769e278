#pragma once

#include <string>

#include "common/child_state.hpp"
#include "orchestrator/process/child.hpp"

namespace shardprof {

struct ProgramResult {
  ChildState state;
  std::string output;  // its stdout; its stderr is ours

  bool has_succeeded() const { return state.kind == ChildState::Kind::exited && state.code == 0; }
};

/// Runs it to its end. On `Interrupted`, it and whatever it started are killed.
ProgramResult run_program(Launch launch);

/// What the program prints, without the space around it. Throws unless it succeeds.
std::string output_of(const Launch& launch);

}  // namespace shardprof
