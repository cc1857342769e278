#pragma once

#include "orchestrator/plan/problem.hpp"

namespace shardprof {

/// Why a problem has no plan: the layers that fit nowhere, or else the memory that is lacking.
/// `names` has one for each layer, which may be empty.
std::string explain_obstacle(const Problem& problem, const std::vector<std::string>& names);

}  // namespace shardprof
