// From a request for generation to its plan: the users, their context and groups, and the stages.
#pragma once

#include "orchestrator/plan/planner.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Completes the scenario. If there is no plan it throws, and says what would fit.
Plan plan_generation(const PlanRequest& request, Scenario& scenario, Console& console);

/// Completes it for stages that the user has chosen.
void adopt_generation_stages(Scenario& scenario, const Stages& stages, Console& console);

/// The hosts as a lone user's token finds them.
Problem one_token(const Scenario& scenario, const Generation& generation);

/// Whether those stages, with the users in so many groups, keep within the scenario's limits.
bool is_within_limits(const Scenario& scenario, int groups, const Stages& stages);

}  // namespace shardprof
