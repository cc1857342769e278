#pragma once

#include "orchestrator/report/console.hpp"
#include "orchestrator/sweep/job.hpp"

namespace shardprof {

/// Points out what makes a finished sweep's figures less sure, and what it could not reach.
void remark_on_jobs(const std::vector<Job>& jobs, const Results& results, Console& console);

}  // namespace shardprof
