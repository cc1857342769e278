// The report that `show --html` writes.
#pragma once

#include "orchestrator/plan/cost_model.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof::html {

// A plan as the report needs it.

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

/// The whole report. It has no script, and loads nothing.
std::string report_page(const Results& results, const DrawnPlan& plan);

}  // namespace shardprof::html
