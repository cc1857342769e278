// The report that `--html` writes.
#pragma once

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/report/drawn_plan.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof::html {

/// The whole report. It has no script, and loads nothing. `warnings` join those of the results.
std::string report_page(const Results& results, const DrawnPlan& plan,
                        const std::vector<std::string>& warnings = {});

/// The same for a pipeline that has its stages, with the results of its first stage's host.
std::string plan_page(const Pipeline& pipeline, const PlanNotes& notes,
                      const std::vector<std::string>& warnings);

constexpr FileKind page_kind{
    "an HTML page", [](const fs::path& /*path*/, const std::string& start) {
      const std::string text = lower_case(trim(start));
      return text.starts_with("<!doctype html") || text.starts_with("<html");
    }};

}  // namespace shardprof::html
