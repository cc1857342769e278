// The plan with the least of a time that depends on all its stages, such as a token's way round.
#pragma once

#include "orchestrator/plan/planner.hpp"

namespace shardprof {

/// A second time that a plan must keep within.
struct TimeLimit {
  Timing timing;
  double most_s = unlimited;
};

/// Of the search's table, which grows as `exact_search_size` does.
constexpr double largest_timing_search = 4e8;

/// The stages fit in the memory that `problem` gives them. Of equally quick plans it takes that
/// with the fewest hosts, then the least latency, then the shortest round. Plans that take more
/// than `known_s` are not looked for. The plan's bound is one on the objective.
Plan find_quickest_plan(const Problem& problem, const Timing& objective,
                        const std::optional<TimeLimit>& limit = {}, double known_s = unlimited,
                        double largest_exact = largest_timing_search);

}  // namespace shardprof
