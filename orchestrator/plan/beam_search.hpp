#pragma once

#include <optional>

#include "orchestrator/plan/host_prices.hpp"

namespace shardprof {

/// Goes from place to place, keeping at each only the cheapest few choices of hosts that reach it.
/// If that leads nowhere, it tries again with the kinds that ran out made dearer. It may still miss
/// a route that exists.
std::optional<Route> find_some_route(const StageTable& table, const Moves& moves, HostPrices prices,
                                     std::size_t most_stages);

}  // namespace shardprof
