// The report's charts of time and memory against the length of a conversation.
#pragma once

#include "orchestrator/report/drawn_plan.hpp"
#include "orchestrator/report/markup.hpp"

namespace shardprof::html {

/// Empty unless the results are of generation, and have every layer.
Markup context_sections(const Results& results, const DrawnPlan& plan);

/// It is empty unless the plan is for arriving requests.
Markup load_section(const DrawnPlan& plan);

}  // namespace shardprof::html
