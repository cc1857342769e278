// The plan with the shortest step of training.
//
// A step's time comes only from simulating it, so the search branches and bounds. Its bounds are
// the longest of several paths that every step must take, minimised by dynamic programming.
#pragma once

#include "orchestrator/plan/search/planner.hpp"
#include "orchestrator/plan/search/routes.hpp"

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

/// Moves one part from a stage to any other, swaps the kinds of two of the first `hosts` stages, or
/// gives one of those a host that is idle, for as long as that lowers `weigh` and there is `effort`
/// left. `sizes` has the hosts of each kind.
void improve(Placing placing, std::size_t hosts, const HostCounts& sizes, const double& effort,
             const std::function<double(const Placing&)>& weigh);

/// Returns the least sum of the stages' times over all ways to cut the model, on any of the hosts.
/// `seconds` is given each stage as both problems have it, and is infinite for one to leave out.
double least_total_s(const Problem& relaxed, const Problem& real, double busy,
                     const std::function<double(const StageModel&, const StageModel&)>& seconds);

/// Returns the problem for plans on at most so many `hosts` of one machine, with each layer's least
/// slowdown for `busy` hosts or more.
Problem least_slowed(Problem problem, double busy, int hosts);

/// The problem must have a step. Of equally quick plans it takes one with the fewest hosts. The
/// plan's bound is one on the step.
Plan find_shortest_step(const Problem& problem, const StepSearch& options = {});

}  // namespace shardprof
