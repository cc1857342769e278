// The part of the report that gives the answer: the plan.
#pragma once

#include "orchestrator/report/drawn_plan.hpp"
#include "orchestrator/report/markup.hpp"

namespace shardprof::html {

std::string plan_heading(const Results& results, const DrawnPlan& plan);

/// The plan must have stages. `warnings` go after what the reader needs first.
Markup plan_sections(const Results& results, const DrawnPlan& plan, const Markup& warnings);

}  // namespace shardprof::html
