// What is added to finished rows, in workers and passes of its own so that it disturbs no timing.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/profile/process_executor.hpp"
#include "orchestrator/profile/setup.hpp"
#include "orchestrator/profile/sweep.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

struct Extras {
  int operators = 0;    // how many each row lists
  bool traced = false;  // every row's operators are recorded, whether or not it lists them
  bool tensors = false;
  bool backward = false;
};

struct ExtrasOutcome {
  std::size_t jobs = 0;
  int failures = 0;
};

/// Gives the extras to the rows that lack them. `chosen` has a job for each row that the run
/// covers, whether or not it had to be timed. What is found is saved even if this throws.
ExtrasOutcome add_extras(const Extras& extras, const std::vector<Job>& chosen,
                         const ProfileSetup& setup, const SweepSettings& settings,
                         ProcessExecutor& executor, ResultsStore& store, Console& console);

}  // namespace shardprof
