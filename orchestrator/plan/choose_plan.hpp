// From a request to its plan: which search answers it, and what to say if none does.
#pragma once

#include "orchestrator/plan/certainty.hpp"
#include "orchestrator/plan/planner.hpp"
#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/plan/serving.hpp"

namespace shardprof {

struct Planned {
  Scenario scenario;
  Plan plan;
};

/// For training with a global batch: the request with only the results of the batch size that gives
/// the shortest step.
PlanRequest with_best_microbatch(const PlanRequest& request, Console& console);

/// Among results at several batch sizes it chooses one. Throws, naming the obstacle, if there is no
/// plan.
Planned choose_plan(const PlanRequest& asked, Console& console);

/// The same for the request's scenario, which in generation it completes.
Plan plan_or_explain(const PlanRequest& request, Scenario& scenario, Console& console);

/// Completes a scenario for stages that the user has chosen.
void adopt_stages(Scenario& scenario, const Stages& stages, Console& console);

/// For stages on the CPUs of one machine, if more of them work at once than the profile has tried.
void note_unmeasured_sharing(const Problem& problem, const Stages& stages, Console& console);

// Of a scenario that is complete:

Intervals intervals_of(const Scenario& scenario, const Stages& stages);

/// For generation.
TokenCost token_cost(const Scenario& scenario, const Stages& stages);

/// In generation, its gain is in tokens per second.
struct EvenComparison {
  EvenSplit split;
  double time_s = 0;  // its bottleneck, its time per token, or its step
  bool is_within_limits = true;
};
EvenComparison compare_with_even_split(const Scenario& scenario, const Stages& plan);

/// The time that the plan makes as small as it can, and that its bound is on.
double objective_s(const Scenario& scenario, const Stages& stages);

/// For a plan that has a bound: how far it may be from the best.
std::string describe_gap(const Scenario& scenario, const Plan& plan);

}  // namespace shardprof
