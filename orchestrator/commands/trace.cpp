#include <unistd.h>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/report/trace_view.hpp"

namespace shardprof {

int run(const TraceCommand& command, Console& console) {
  const TraceTotals totals = total_trace(command.trace);
  for (const std::string& warning : totals.warnings) console.warning(warning);
  if (totals.operators.empty()) console.warning(command.trace + " has no operators");
  print_result(command.format == "json"
                   ? trace_json(totals)
                   : trace_table(totals, command.top, Style::of(STDOUT_FILENO)));
  return 0;
}

}  // namespace shardprof
