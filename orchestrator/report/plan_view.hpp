// The forms in which `plan` prints its answer.
#pragma once

#include "orchestrator/plan/planner.hpp"
#include "orchestrator/scenario/scenario.hpp"
#include "orchestrator/terminal/style.hpp"

namespace shardprof {

std::string plan_table(const Scenario& scenario, const Plan& plan, const Style& style);
std::string plan_json(const Scenario& scenario, const Plan& plan);

struct ConsumerPlan {
  std::string text;
  std::vector<std::string> warnings;  // of what the text cannot say, such as the hosts' order
};

/// For another program: "pipeedge", "pt", "split-spec", "device-map", "vllm" or "balance". The cuts
/// must have been restricted to those that it can make.
ConsumerPlan plan_for_consumer(const Scenario& scenario, const Stages& stages,
                               const std::string& format);

/// The model, the batch size and the number of stages.
std::string plan_heading(const Scenario& scenario, const Stages& stages);
/// "25.1 samples/s".
std::string throughput_text(double samples_per_s);
/// For a plan that has a bound: how far it may be from the best.
std::string describe_gap(const Scenario& scenario, const Plan& plan);

}  // namespace shardprof
