// A plan as the report needs it.
#pragma once

#include "orchestrator/plan/problem.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof::html {

struct DrawnStage {
  std::string host;
  LayerRange layers;
  double compute_s = 0;
  double transfer_s = 0;
  double memory_bytes = 0;
};

using DrawnPlan = std::vector<DrawnStage>;

DrawnPlan draw_plan(const Problem& problem, const Stages& stages);

/// From the output of `plan --format json`. Throws `BadValue` unless it covers these results'
/// layers.
DrawnPlan parse_plan(const std::string& text, const Results& results);

}  // namespace shardprof::html
