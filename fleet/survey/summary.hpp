#pragma once

#include "fleet/survey/folder.hpp"

namespace shardprof::fleet {

/// A line for each host.
std::string summary_table(const std::vector<DeviceGroup>& groups, const Census& census,
                          const Style& style);

}  // namespace shardprof::fleet
