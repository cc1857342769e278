// The plan with the shortest step of training.
//
// A step's time comes only from simulating it, so the search branches and bounds. Its bounds are
// the longest of several paths that every step must take, minimised by dynamic programming.
#pragma once

#include "orchestrator/plan/search/planner.hpp"

namespace shardprof {

struct StepSearch {
  int least_stages = 1;
  /// In passes simulated and stages weighed. With none, it returns the first plan that fits.
  double effort = 3e7;
};

/// The problem must have a step. Of equally quick plans it takes one with the fewest hosts. The
/// plan's bound is one on the step.
Plan find_shortest_step(const Problem& problem, const StepSearch& options = {});

}  // namespace shardprof
