#pragma once

#include "orchestrator/sweep/job.hpp"
#include "orchestrator/terminal/console.hpp"

namespace shardprof {

/// Points out what makes a finished sweep's figures less sure.
void remark_on_jobs(const std::vector<Job>& jobs, const Results& results, Console& console);

/// Says what it could not reach, and how to.
void report_blocked(const std::vector<Job>& jobs, Console& console);

}  // namespace shardprof
