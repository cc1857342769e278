// What `profile` refuses or points out, given its jobs.
#pragma once

#include "orchestrator/commands/commands.hpp"

namespace shardprof {

/// Before measuring. `now` describes this run, and `earlier` is the file, if there is one.
void check_jobs(const std::vector<Job>& jobs, const ProfileCommand& command, const Results& now,
                const Results* earlier, Console& console);

/// After measuring.
void remark_on_jobs(const std::vector<Job>& jobs, Console& console);

}  // namespace shardprof
