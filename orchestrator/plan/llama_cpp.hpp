// The plans that llama.cpp can run, its flags for them, and the one that it would make itself.
#pragma once

#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Makes each host a type of its own, with the main host's CPU first. Where no CPU was profiled,
/// that can hold only the embedding. The scenario's types must be the cluster's.
void arrange_for_llama_cpp(Scenario& scenario, const Cluster& cluster, const Reserve& reserve);
/// Keeps the embedding on the main host, and settles flash attention if the request does.
void apply_llama_cpp_rules(Scenario& scenario, const PlanRequest& request);

/// With flash attention and without, as far as all the profiles allow. None for another runtime.
std::vector<Scenario> ways_to_attend(const Scenario& scenario);

/// Those after the first stage, as llama.cpp is told of them.
struct Offloaded {
  std::vector<std::string> servers;
  std::vector<std::string> devices;
  std::vector<int> layers;
};
Offloaded offloaded(const Scenario& scenario, const Stages& stages);

/// Why those stages have no flags yet, such as an address that is not known. Empty if they have.
std::string obstacle_to_flags(const Scenario& scenario, const Stages& stages);

// Of a scenario that is complete:

/// What the main host has left for llama-server to keep earlier prompts in.
std::uint64_t prompt_cache_bytes(const Scenario& scenario, const Stages& stages);
/// False if the stages do not fit, or would send a block's cache from one device to another.
bool can_be_predicted(const Scenario& scenario, const Stages& stages);
/// Throws `UsageError` if there is an obstacle to them.
std::string llama_cpp_flags(const Scenario& scenario, const Stages& stages);
/// What the flags cannot say.
std::vector<std::string> llama_cpp_warnings(const Scenario& scenario, const Stages& stages);
/// The devices share as many layers as fit, in proportion to their free memory.
Stages split_by_memory(const Scenario& scenario);

}  // namespace shardprof
