#pragma once

#include "fleet/lead/hosts.hpp"
#include "fleet/survey/census.hpp"

namespace shardprof::fleet {

using Descriptions = std::map<int, letter::Description>;  // by rank

/// The hosts that are present, with what `earlier` knows of those whose kind is unchanged, and then
/// the others that it has.
std::vector<HostRecord> call_roll(const Hosts& hosts, const Descriptions& descriptions,
                                  const std::vector<HostRecord>& earlier);

}  // namespace shardprof::fleet
