#pragma once

#include "fleet/lead/leader.hpp"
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
/// host fails or the run is interrupted. A row is announced only once it is on disk.
void gather_rows(std::vector<DeviceGroup>& groups, const ProfileCommand& command,
                 const LayerFolder& model, Leader& leader, Console& console);

}  // namespace shardprof::fleet
