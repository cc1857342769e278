#pragma once

#include "fleet/lead/leader.hpp"
#include "fleet/survey/census.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof::fleet {

/// The hosts that share a results file.
struct DeviceGroup {
  std::string type;
  std::vector<int> ranks;
  Results description;
  ResultsStore store;
};

/// Shares out the layers that each group's file lacks, and saves the rows as they come, also when a
/// host fails or the run is interrupted. False if a layer has failed.
bool gather_rows(std::vector<DeviceGroup>& groups, const std::vector<HostRecord>& hosts,
                 const ProfileCommand& command, const LayerFolder& model, Leader& leader,
                 Console& console);

}  // namespace shardprof::fleet
