// What `plan` and `verify` share.
#pragma once

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/plan/planner.hpp"

namespace shardprof {

Scenario read_scenario(const PlanOptions& options, Console& console);

/// Throws, naming the obstacle, if there is no plan.
Plan plan_or_explain(const Scenario& scenario, Console& console);

}  // namespace shardprof
