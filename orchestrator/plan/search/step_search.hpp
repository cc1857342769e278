// The plan with the shortest step of training.
//
// A step's time comes only from simulating it, so the search branches and bounds. Its bounds are
// the longest of several paths that every step must take, minimised by dynamic programming.
#pragma once

#include "orchestrator/plan/search/planner.hpp"

namespace shardprof {

struct StepSearch {
  int least_hosts = 1;
  /// In passes simulated and stages weighed. With none, it returns the first plan that fits.
  double effort = 3e7;
};

/// A stage that a search has proposed.
struct Placed {
  std::size_t kind = 0;
  std::size_t end = 0;  // It counts among the cuts.
};
using Placing = std::vector<Placed>;

/// Steps that differ by less than this share are equally long.
constexpr double step_rounding = 1e-9;

/// Moves one part from a stage to any other, or swaps the kinds of two of the first `hosts` stages,
/// for as long as that lowers `weigh` and there is `effort` left.
void improve(Placing placing, std::size_t hosts, const double& effort,
             const std::function<double(const Placing&)>& weigh);

/// Returns the problem for plans on at most so many `hosts` of one machine, with each layer's least
/// slowdown for `busy` hosts or more.
Problem least_slowed(Problem problem, double busy, int hosts);

/// The problem must have a step. Of equally quick plans it takes one with the fewest hosts. The
/// plan's bound is one on the step.
Plan find_shortest_step(const Problem& problem, const StepSearch& options = {});

}  // namespace shardprof
