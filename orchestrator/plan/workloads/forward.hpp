// Forward passes: batches follow each other through the stages, and the slowest sets the pace.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

/// `verify` checks this many, so that one slot of each queue is checked twice.
constexpr int checked_microbatches = queue_slots + 1;

std::unique_ptr<Pipeline> forward_pipeline(const PlanRequest& request, Scenario scenario);

}  // namespace shardprof
