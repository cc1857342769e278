#pragma once

#include "orchestrator/results/insight.hpp"

namespace shardprof {

/// Totals by operator for one pass's events, with the `count` that take longest themselves.
Operators summarise_operators(const std::vector<OpEvent>& events, std::size_t count);

}  // namespace shardprof
