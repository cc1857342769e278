#pragma once

#include <vector>

#include "orchestrator/sweep/job.hpp"

namespace shardprof {

/// The layer to time again in each later group, given the finished jobs of the first: the one that
/// takes the least memory among those that are not unusually short. Null if all are ranges.
const Job* choose_reference(const std::vector<Job*>& finished);

}  // namespace shardprof
