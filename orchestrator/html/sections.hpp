// The parts of the report. Each is empty if the results have nothing for it.
#pragma once

#include "orchestrator/html/drawn_plan.hpp"
#include "orchestrator/html/markup.hpp"

namespace shardprof::html {

// By layer, with the plan's stages behind:
Markup time_section(const Results& results, const DrawnPlan& plan);
Markup memory_section(const Results& results, const DrawnPlan& plan);
Markup cuts_section(const Results& results, const DrawnPlan& plan);
Markup layers_section(const Results& results);

Markup plan_section(const DrawnPlan& plan);
Markup ranges_section(const Results& results);
Markup operators_section(const Results& results);
Markup timeline_section(const Timeline& timeline);
Markup system_section(const Results& results);

}  // namespace shardprof::html
