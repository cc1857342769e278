// `plan --refine`: measures the stages of the best few partitions, so that no sum decides the plan.
#pragma once

#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Adds ranges to the results that were taken on this machine, until the request's plan is one
/// whose stages they have. Throws if there are no such results.
void refine_plan(const PlanRequest& request, Console& console);

}  // namespace shardprof
