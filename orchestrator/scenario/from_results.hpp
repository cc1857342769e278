#pragma once

#include "orchestrator/scenario/cluster.hpp"
#include "orchestrator/scenario/scenario.hpp"

namespace shardprof {

/// Reads each type's results, which must be whole and of one model and batch size. A type that
/// states no memory has that of the machine or accelerator that was profiled.
Scenario scenario_from_results(const Cluster& cluster, const QueueDepths& queues,
                               std::vector<std::string>& warnings);

}  // namespace shardprof
