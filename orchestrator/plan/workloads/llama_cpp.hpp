// Generation under llama.cpp: the plan, its flags, and how it compares with llama.cpp's default.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"

namespace shardprof {

std::unique_ptr<Pipeline> llama_cpp_pipeline(const PlanRequest& request, Scenario scenario);

/// What `verify` needs to have llama.cpp run a plan.
struct LlamaRun {
  struct Device {
    std::string name;
    std::string address;  // It is empty on the main host.
  };
  struct ExpertTensor {
    int layer = 0;
    std::string name;  // It has no ending such as ".weight".
    double share = 0;  // This is its part of the layer's experts.
    std::size_t stage = 0;
  };

  std::vector<std::string> flags;         // Every one of llama.cpp's programs takes these.
  std::vector<std::string> server_flags;  // These are the ones that the plan prints.
  int threads = 1;
  std::vector<Device> devices;  // Each stage has one.
  std::vector<ExpertTensor> experts;
};

/// For a pipeline from `llama_cpp_pipeline`. It throws `UsageError` if a server's address is
/// unknown.
LlamaRun llama_run_of(const Pipeline& pipeline);

/// For such a pipeline, with stages or without. Returns the longest context that any placement has
/// room for, which may be 0.
int longest_llama_context(Pipeline& pipeline);

}  // namespace shardprof
