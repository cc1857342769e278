// What `profile` refuses or points out before it measures its jobs.
#pragma once

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

/// The command's rule, capped so that the file stays within the limit on samples.
StoppingRule rule_within_limits(const std::vector<Job>& jobs, const ProfileCommand& command,
                                const ResultsStore& store);

/// `now` describes this run, and `earlier` is the file, if there is one.
void check_jobs(const std::vector<Job>& jobs, const ProfileCommand& command, const Results& now,
                const Results* earlier, Console& console);

}  // namespace shardprof
