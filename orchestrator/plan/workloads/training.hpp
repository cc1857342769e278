// Training: microbatches go forward, their gradients come back, and the optimiser ends the step.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

/// Throws `UsageError` if the request does not suit training, or its consumer.
void check_training(const PlanRequest& request, const Scenario& scenario);

std::unique_ptr<Pipeline> training_pipeline(const PlanRequest& request, Scenario scenario);

}  // namespace shardprof
