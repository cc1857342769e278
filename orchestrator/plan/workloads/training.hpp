// Training: microbatches go forward, their gradients come back, and the optimiser ends the step.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

/// Throws `UsageError` unless the request and the results agree on how to train.
std::unique_ptr<Pipeline> training_pipeline(const PlanRequest& request, Scenario scenario,
                                            std::vector<std::string>& warnings);

}  // namespace shardprof
