// The forms in which `trace` prints its totals.
#pragma once

#include "orchestrator/terminal/style.hpp"
#include "orchestrator/trace/trace_totals.hpp"

namespace shardprof {

std::string trace_table(const TraceTotals& totals, std::size_t most_operators, const Style& style);
std::string trace_json(const TraceTotals& totals);

}  // namespace shardprof
