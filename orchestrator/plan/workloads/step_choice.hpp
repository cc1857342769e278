// Chooses a step's microbatches, its replicas and its stages, or says what would fit.
#pragma once

#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/plan/search/planner.hpp"

namespace shardprof {

struct StepPlan {
  Step step;
  Plan plan;
  double step_s = unlimited;
  std::vector<std::string> notes;

  double microbatch_s() const { return step_s / step.microbatches / step.replicas; }
};

/// Returns the step that the request describes, with no more replicas than it names.
Step first_step(const PlanRequest& request, const Scenario& scenario);

/// Starts from that step. If there is no plan it throws, and says what would fit.
StepPlan plan_step(const PlanRequest& request, const Scenario& scenario, const Step& first);

/// Throws `UsageError` if the step's microbatches do not suit a pipeline of so many hosts.
void check_microbatches(const Step& step, int hosts);

}  // namespace shardprof
