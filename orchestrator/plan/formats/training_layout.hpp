// Plans for training, as other programs take them.
#pragma once

#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// For "megatron", "torchtitan" or "deepspeed".
std::string training_layout(const Scenario& scenario, const Stages& stages,
                            const std::string& format);

/// What the plan counts on, and the text of that format cannot say.
std::vector<std::string> training_advice(const Scenario& scenario, const Stages& stages,
                                         const std::string& format);

/// It counts those of all the replicas.
std::int64_t samples_in_step(const Scenario& scenario);

}  // namespace shardprof
