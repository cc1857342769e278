// Plans for training, as other programs take them.
#pragma once

#include "orchestrator/base/json.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// For "megatron", "torchtitan" or "deepspeed".
std::string training_layout(const Scenario& scenario, const Stages& stages,
                            const std::string& format);

/// What the plan counts on, and the text of that format cannot say.
std::vector<std::string> training_advice(const Scenario& scenario, const Stages& stages,
                                         const std::string& format);

// The keys that training adds to a plan's JSON.

Json training_json(const TrainingStage& stage);
Json step_json(const Scenario& scenario, const Stages& stages, double step_s);

}  // namespace shardprof
