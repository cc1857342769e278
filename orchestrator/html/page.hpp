#pragma once

#include "orchestrator/html/drawn_plan.hpp"

namespace shardprof::html {

/// The whole report. It has no script, and loads nothing.
std::string report_page(const Results& results, const DrawnPlan& plan);

}  // namespace shardprof::html
