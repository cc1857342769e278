#include "orchestrator/scenario/python_memory.hpp"

#include <fmt/format.h>

#include "common/error.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/model/exporter.hpp"

namespace shardprof {
namespace {

double measure(const std::string& consumer) {
  const std::string output = run_python("shardprof_export.consumer_memory", {consumer});
  const std::optional<double> bytes = parse_number(output);
  if (!bytes) throw Error("Python printed '" + output + "'");
  return *bytes;
}

}  // namespace

std::string allow_for_python(Scenario& scenario, std::vector<std::string>& warnings) {
  std::vector<Capacity*> hosts;
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    Capacity& capacity = scenario.problem.types[type].capacity;
    // On a GPU, Python's context is the same as a worker's.
    if (scenario.profiles[type].is_accelerated() || scenario.states_runtime[type]) continue;
    if (capacity.memory_bytes != unlimited) hosts.push_back(&capacity);
  }
  if (scenario.consumer.empty() || hosts.empty()) return "";
  try {
    const double bytes = measure(scenario.consumer);
    for (Capacity* host : hosts) host->runtime_bytes = std::max(host->runtime_bytes, bytes);
    return fmt::format(
        "each stage is allowed {} for Python and its libraries, as measured on this machine; "
        "--runtime-memory sets another figure",
        format_bytes(bytes));
  } catch (const Error& error) {
    warnings.push_back(
        fmt::format("the stages' memory leaves out Python's, which cannot be measured here ({}); "
                    "give it with --runtime-memory",
                    error.what()));
    return "";
  }
}

}  // namespace shardprof
