// How a plan compares with giving each stage as many layers as the next.
#pragma once

#include "orchestrator/plan/problem.hpp"

namespace shardprof {

struct EvenSplit {
  Stages stages;
  PipelineCost cost;
  double gain = 0;  // the plan's throughput over this one's, less 1
  /// How much of a gain the uncertainty of the layers' times could explain, if that is known.
  std::optional<double> noise;
};

/// Across all the hosts allowed, the plan's own first. Where only some cuts are allowed, it evens
/// out the number of those.
EvenSplit compare_with_even_split(const Problem& problem, const Stages& plan);

}  // namespace shardprof
