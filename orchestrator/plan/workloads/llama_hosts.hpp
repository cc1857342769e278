// The hosts as llama.cpp's main host reaches them, and the split that it would make over them.
#pragma once

#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Its scheduler takes 16 backends, of which the CPU is one and a BLAS may be another.
constexpr int most_llama_devices = 14;

struct LlamaHost {
  std::string device;            // It is empty unless the host is a device of the main host.
  std::string rpc;               // It may be `unknown_rpc_address`.
  bool has_unused_link = false;  // It is such a device, though the user has given it a link.
};

/// Makes each host a type of its own, with the main host's CPU first, and returns how each is
/// reached. Where no CPU was profiled, that can hold only the embedding.
std::vector<LlamaHost> arrange_for_llama_cpp(Scenario& scenario, const Reserve& reserve);

/// The devices share as many layers as fit, in proportion to their free memory.
Stages split_by_memory(const Scenario& scenario, const std::vector<LlamaHost>& hosts);

}  // namespace shardprof
