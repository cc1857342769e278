// For problems too large to search exactly: a good route, and a bound on how good the best is.
#pragma once

#include <optional>

#include "orchestrator/plan/stage_table.hpp"

namespace shardprof {

struct BoundedRoute {
  std::optional<Route> route;
  Ticks bound = 0;  // no route has a smaller bottleneck; infinite if there is proven to be none
};

/// Any route, however slow.
bool finds_fitting_route(const StageTable& table);

BoundedRoute find_good_route(const StageTable& table);

}  // namespace shardprof
