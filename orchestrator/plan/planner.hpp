// Chooses the cuts, the hosts and their order. It reads no clock and no file.
#pragma once

#include "orchestrator/plan/problem.hpp"

namespace shardprof {

/// Of `exact_search_size`.
constexpr double largest_exact_search = 2e10;

struct Plan {
  Stages stages;  // empty if none was found
  /// Only where the search was not exact: no plan has a smaller bottleneck. It is infinite if there
  /// is proven to be none.
  std::optional<double> bound_s;
};

/// The problem must have a host.
Plan find_plan(const Problem& problem, double largest_exact = largest_exact_search);

/// Whether a plan is found once every host has that much more memory.
bool fits_with(const Problem& problem, double more_bytes);

}  // namespace shardprof
