#pragma once

#include "fleet/lead/leader.hpp"

namespace shardprof::fleet {

/// Gives those ranks the layer files that they lack, and the model's inputs.
void share_model(const ProfileSetup& setup, const std::vector<int>& ranks, Leader& leader,
                 Console& console);

}  // namespace shardprof::fleet
