// What a sweep refuses, points out or marks before it measures its jobs.
#pragma once

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

/// The command's rule, capped so that the file stays within the limit on samples.
StoppingRule rule_within_limits(const std::vector<Job>& jobs, const ProfileCommand& command,
                                const Results& now, const ResultsStore& store);

/// Of what on this machine makes times unsure. `now` describes this run.
void warn_of_machine(const Results& now, Console& console);

/// `now` describes this run, and `earlier` is the file, if there is one.
void check_jobs(const std::vector<Job>& jobs, const ProfileCommand& command, const Results& now,
                const Results* earlier, Console& console);

/// For --force: marks the file's rows of these jobs as ones to measure again.
void outdate_rows_of(const std::vector<Job>& jobs, ResultsStore& store);

}  // namespace shardprof
