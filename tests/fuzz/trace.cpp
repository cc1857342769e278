#include <sys/mman.h>

#include "common/os.hpp"
#include "orchestrator/report/trace_totals.hpp"
#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  const UniqueFd file(::memfd_create("trace", 0));
  require(::write(file.get(), input.data(), input.size()) == std::ssize(input));
  const TraceTotals totals = total_trace("/proc/self/fd/" + std::to_string(file.get()));
  for (const TracedOperator& op : totals.operators) require(op.totals.self_ns >= 0);
  trace_table(totals, totals.operators.size(), {.unicode = true});
  trace_json(totals);
}
