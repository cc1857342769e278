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

// For problems too large to search exactly: a good route, and a bound on how good the best is.

struct BoundedRoute {
  std::optional<Route> route;
  Ticks bound = 0;  // no route has a smaller bottleneck; infinite if there is proven to be none
};

/// Any route, however slow.
bool finds_fitting_route(const StageTable& table);

BoundedRoute find_good_route(const StageTable& table);

}  // namespace shardprof
