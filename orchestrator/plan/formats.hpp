// Plans and profiles as other programs take them.
#pragma once

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/plan/certainty.hpp"
#include "orchestrator/plan/planner.hpp"
#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Those that a plan and a verdict both have.
Json intervals_json(const Intervals& intervals, const Scenario& scenario);

std::string plan_json(const Scenario& scenario, const Plan& plan);

/// Of a plan or a verdict for a stand-in: the same, but with null for every time and rate that
/// would be taken for the model's.
Json without_speeds(Json json);

/// For generation on hosts with a limit on memory; else empty.
std::string describe_capacity(const Scenario& scenario, const Stages& stages);

struct ConsumerPlan {
  std::string text;
  std::vector<std::string> warnings;  // of what the text cannot say, such as the hosts' order
};

/// For another program: "pipeedge", "pt", "split-spec", "device-map", "vllm", "sglang",
/// "balance", "llama.cpp", "megatron", "torchtitan" or "deepspeed". The cuts must have been
/// restricted to those that it can make.
ConsumerPlan plan_for_consumer(const Scenario& scenario, const Stages& stages,
                               const std::string& format);

/// PipeDream's graph.txt: a node for the input and one per layer, then the edges that chain them.
void write_pipedream_graph(const Results& results, const std::string& file, Console& console);

}  // namespace shardprof
