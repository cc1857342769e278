// The best route, by dynamic programming over how many hosts of each kind have been used.
#pragma once

#include <optional>

#include "orchestrator/plan/stage_table.hpp"

namespace shardprof {

/// Grows as the search's time does: the product of each kind's hosts plus one, times the kinds,
/// times the square of the layers, of which it counts at least 64.
double exact_search_size(const StageTable& table);

bool has_route(const StageTable& table, const Moves& moves);

/// With the least bottleneck, then the fewest hosts, then the least latency, then the most even
/// stages. Empty if there is none.
std::optional<Route> find_best_route(const StageTable& table);

}  // namespace shardprof
