// How sure a prediction is, and which plan to take where the profile cannot tell them apart.
//
// A time is predicted again from each block of the profile's rounds. How those differ shows both
// the rows' scatter and the machine's drift. docs/accuracy.md has the method.
#pragma once

#include "orchestrator/plan/planner.hpp"
#include "orchestrator/plan/serving.hpp"

namespace shardprof {

/// It should hold the time of a run as often as `interval_level` says.
struct Interval {
  double low = 0;
  double high = 0;
};

/// Each is empty if the profile has too few samples, or the time does not apply.
struct Intervals {
  std::optional<Interval> bottleneck;
  std::optional<Interval> latency;
  std::optional<Interval> ttft;
  std::optional<Interval> tpot;
  std::vector<std::optional<Interval>> stages;  // of their compute
  std::optional<Interval> step;
};

Intervals intervals_of(const Problem& problem, const Stages& stages);
Intervals intervals_of(const Serving& serving, const Stages& stages);

/// Those that fit in memory, and differ in that one cut has moved to the next place.
std::vector<Stages> neighbours_of(const Problem& problem, const Stages& stages);

struct Choice {
  const Problem& problem;       // with the memory that the stages need
  std::vector<Timing> timings;  // the objective, and any other that must not suffer
  std::function<bool(const Stages&)> is_within_limits;
  /// For the same problem with fewer hosts. Empty if the plan is to keep its hosts.
  std::function<Plan(const Problem&)> search;
};

/// Of the plans that cannot be told from the fastest, takes the one with the fewest hosts, and then
/// with the most free memory on its fullest host.
Plan settle_ties(const Choice& choice, Plan fastest);

}  // namespace shardprof
