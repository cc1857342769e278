// The ways to divide hosts with several devices into tensor-parallel groups, and those among
// replicas.
//
// A group is the devices that run one stage, and never spans hosts. Every replica has as many
// devices of each type of host. A replica within one host passes its stages' outputs over the
// interconnect. For one that spans hosts, all those transfers count at the network's rate.
//
// The searches know nothing of tensor ranks. A layout turns each group of devices into one host,
// and adds the collectives to the layers' times. The workload's own pipeline then plans for those.
#pragma once

#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// What the workload and the plan's consumer allow.
struct LayoutRules {
  std::string no_degree;         // If there can be no tensor parallelism, this says why.
  bool copies_heads = true;      // A degree may exceed the heads of keys and values.
  bool has_equal_hosts = false;  // Every host of a replica must run as many ranks.
  int most_replicas = 0;         // With 0, the workload has no replicas or chooses its own.
  bool is_server = false;  // It divides the cache by its own rules, and not by the model's plan.
};

/// Lists those to choose among, the lower degrees and the shorter pipelines first. The scenario
/// must be one `with_shares`. Throws `UsageError` if the request asks for one that cannot be.
std::vector<Layout> layouts_for(const Scenario& whole, const PlanRequest& request,
                                const LayoutRules& rules, std::vector<std::string>& notes);

/// Its times include the collectives.
Scenario laid_out(const Scenario& whole, const PlanRequest& request, const LayoutRules& rules,
                  const Layout& layout);

}  // namespace shardprof
