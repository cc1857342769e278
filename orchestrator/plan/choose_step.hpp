// From a request for training to its plan: the step's microbatches, its replicas, and its stages.
#pragma once

#include "orchestrator/plan/planner.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Throws `UsageError` unless the request and the results agree on whether and how to train.
void check_training(const PlanRequest& request, const Scenario& scenario);

/// Gives a scenario of training the step that the request describes, with no more replicas than it
/// names.
void choose_first_step(const PlanRequest& request, Scenario& scenario);

/// Completes the scenario's step. If there is no plan it throws, and says what would fit.
Plan plan_step(const PlanRequest& request, Scenario& scenario, Console& console);

/// Throws `UsageError` if the step has too few microbatches for so many stages.
void check_microbatches(const Step& step, int stages);

/// For each replica after the first, the host of each stage.
std::vector<std::vector<std::string>> other_replicas(const Problem& problem, const Stages& stages);

/// Of a step, over all replicas.
std::int64_t samples_in_step(const Scenario& scenario);

const char* schedule_name(Schedule schedule);

}  // namespace shardprof
