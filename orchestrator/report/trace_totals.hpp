// Totals per operator for a Chrome trace of any size, with its events in any order.
#pragma once

#include <map>

#include "orchestrator/base/files.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/operators.hpp"

namespace shardprof {

struct TracedOperator {
  std::string name;
  bool is_kernel = false;  // its time is in that of the operators that launch it too
  CallTotals totals;
};

struct TraceTotals {
  std::vector<TracedOperator> operators;  // by self time
  std::map<std::string, double> cpu_seconds_by_kind;
  std::map<std::string, double> device_seconds_by_kind;
  std::vector<std::string> warnings;
};

TraceTotals total_trace(const fs::path& path);

// The forms in which `trace` prints its totals.

std::string trace_table(const TraceTotals& totals, std::size_t most_operators, const Style& style);
std::string trace_json(const TraceTotals& totals);

}  // namespace shardprof
