// Which plan to take where the profile cannot tell several apart.
#pragma once

#include "orchestrator/plan/search/timing_search.hpp"

namespace shardprof {

/// Returns the plans that fit in memory, and differ in that one cut has moved to the next place.
std::vector<Stages> neighbours_of(const Problem& problem, const Stages& stages);

struct Choice {
  const Problem& problem;       // It has the memory that the stages need.
  std::vector<Timing> timings;  // The objective comes first, and the others must not suffer either.
  std::function<bool(const Stages&)> is_within_limits;
  /// It plans for the same problem with fewer hosts, and is empty if the plan is to keep its hosts.
  std::function<Plan(const Problem&)> search;
};

/// Lists the plans that cannot be told from the fastest. Among equal hosts it takes that with the
/// fewest, and then with the most free memory on its fullest host. Among unequal ones it keeps the
/// fastest, or offering a better host could lead to a slower plan.
Plan settle_ties(const Choice& choice, Plan fastest);

}  // namespace shardprof
