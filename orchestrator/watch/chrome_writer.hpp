#pragma once

#include "orchestrator/results/timeline.hpp"
#include "orchestrator/watch/sweep_log.hpp"

namespace shardprof {

/// A process for each worker, with its phases and its operators, and one for the counters.
std::string chrome_trace(const SweepLog& log, const Timeline& timeline);

}  // namespace shardprof
