#pragma once

#include <optional>

#include "orchestrator/plan/host_prices.hpp"

namespace shardprof {

/// Goes from place to place, keeping at each only the cheapest few choices of hosts that reach it.
/// So it may miss a route that exists.
std::optional<Route> find_some_route(const StageTable& table, const Moves& moves,
                                     const HostPrices& prices, std::size_t most_stages);

}  // namespace shardprof
