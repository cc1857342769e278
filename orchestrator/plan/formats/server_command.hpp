// The whole commands that start vLLM or SGLang with a plan.
#pragma once

#include "orchestrator/plan/formats/consumer_plan.hpp"
#include "orchestrator/plan/server/batching.hpp"

namespace shardprof {

inline bool is_server_command(const std::string& format) {
  return format == "vllm-serve" || format == "sglang-serve";
}
/// Returns "vllm" for "vllm-serve", and any other format as it is.
inline std::string consumer_of(const std::string& format) {
  return is_server_command(format) ? format.substr(0, format.find('-')) : format;
}

/// Otherwise they are the devices of one machine.
bool are_hosts_machines(const PlanRequest& request, const Scenario& scenario);

/// Throws unless the cache holds one request of the whole context, without which no server starts.
void require_context(const Server& server);

/// Returns a command for each machine of each replica, for the scenario's consumer.
ConsumerPlan server_commands(const Scenario& scenario, const Stages& stages, const Server& server,
                             bool has_machines);

}  // namespace shardprof
