// Generation under llama.cpp, whose main host relays every stage's input and output: the plans that
// it can run, its flags for them, and the split that it would make itself.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

std::unique_ptr<Pipeline> llama_cpp_pipeline(const PlanRequest& request, Scenario scenario);

/// The stages after the first, as llama.cpp is told of them.
struct Offloaded {
  std::vector<std::string> servers;
  std::vector<std::string> devices;
  std::vector<int> layers;
  std::vector<std::string> addresses;  // Each stage has one, which is empty on the main host.
};

/// For a pipeline from `llama_cpp_pipeline`. It throws `UsageError` if a server's address is
/// unknown.
Offloaded offloaded_stages(const Pipeline& pipeline);

}  // namespace shardprof
