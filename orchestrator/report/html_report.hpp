// The report that `show --html` writes.
#pragma once

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/plan/cost_model.hpp"
#include "orchestrator/report/plan_view.hpp"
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

struct DrawnPlan {
  std::vector<DrawnStage> stages;
  std::optional<Gain> gain;
};

DrawnPlan draw_plan(const Problem& problem, const Stages& stages);

/// From the output of `plan --format json`. Throws `BadValue` unless it covers these results'
/// layers.
DrawnPlan parse_plan(const std::string& text, const Results& results);

/// The whole report. It has no script, and loads nothing. `warnings` join those of the results.
std::string report_page(const Results& results, const DrawnPlan& plan,
                        const std::vector<std::string>& warnings = {});

constexpr FileKind page_kind{
    "an HTML page", [](const fs::path& /*path*/, const std::string& start) {
      const std::string text = lower_case(trim(start));
      return text.starts_with("<!doctype html") || text.starts_with("<html");
    }};

}  // namespace shardprof::html
