// A step of training in the HTML report: what each stage does, and when.
#pragma once

#include "orchestrator/report/drawn_plan.hpp"
#include "orchestrator/report/markup.hpp"

namespace shardprof::html {

Markup schedule_plot(const DrawnStep& drawn);

}  // namespace shardprof::html
