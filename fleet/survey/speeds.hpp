#pragma once

#include "fleet/lead/leader.hpp"
#include "fleet/survey/census.hpp"

namespace shardprof::fleet {

/// Has hosts of one kind measure the same few layers, gives each host its type, and warns of those
/// that are not like the others.
void settle_types(std::vector<HostRecord>& hosts, int layers, Leader& leader, Console& console);

}  // namespace shardprof::fleet
