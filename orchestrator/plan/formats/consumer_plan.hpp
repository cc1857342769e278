// Plans as other programs take them.
#pragma once

#include "orchestrator/base/json.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

struct ConsumerPlan {
  std::string text;
  std::vector<std::string> warnings;  // They say what the text cannot, such as the hosts' order.
  std::vector<std::string> notes;
};

/// The cuts must have been restricted to those that the format's consumer can make.
ConsumerPlan plan_for_consumer(const Scenario& scenario, const Stages& stages,
                               const std::string& format);

/// Returns the keys that the scenario's consumer adds to a plan's JSON.
Json consumer_values(const Scenario& scenario, const Stages& stages);

/// As in "18,12".
std::string block_counts(const Scenario& scenario, const Stages& stages);

/// Returns the place of each stage's host among all the hosts, in the order in which they are
/// listed.
std::vector<int> ranks_of(const Problem& problem, const Stages& stages);

/// Takes the hosts for the devices of one machine, and returns "cpu" or a GPU's number for each
/// stage. That is the profiled one if each GPU has a profile of its own, and else they count in
/// order.
std::vector<Json> devices_of(const Scenario& scenario, const Stages& stages);

}  // namespace shardprof
