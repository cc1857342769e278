#include "orchestrator/report/trace_view.hpp"

#include <fmt/format.h>

#include <span>

#include "common/text.hpp"
#include "orchestrator/io/json.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/report/insight_view.hpp"
#include "orchestrator/terminal/table.hpp"
#include "orchestrator/trace/hot_paths.hpp"

namespace shardprof {
namespace {

using Look = Table::Look;

std::string time_cell(double ns) { return ns > 0 ? format_seconds(ns / 1e9) : ""; }

Json hot_paths_json(const std::map<std::string, double>& seconds_by_kind) {
  Json paths = Json::array();
  for (const HotPath& path : find_hot_paths(seconds_by_kind)) {
    paths.push_back({{"class", path.kind}, {"time_us", path.seconds * 1e6}, {"share", path.share}});
  }
  return paths;
}

}  // namespace

std::string trace_table(const TraceTotals& totals, std::size_t most_operators, const Style& style) {
  constexpr std::size_t longest_name = 70;  // a kernel's has all its template arguments
  Table table({{"operator"},
               {"calls", Look::number},
               {"self CPU", Look::number},
               {"total CPU", Look::number},
               {"self device", Look::number, Table::unless_empty},
               {"total device", Look::number, Table::unless_empty}});
  const std::size_t shown = std::min(most_operators, totals.operators.size());
  for (const auto& [name, is_kernel, op] : std::span(totals.operators).first(shown)) {
    table.add({name.size() > longest_name ? fmt::format("{:.{}}...", name, longest_name) : name,
               std::to_string(op.calls), time_cell(op.self_ns), time_cell(op.total_ns),
               time_cell(op.self_device_ns), time_cell(op.device_ns)});
  }
  std::vector<std::string> parts{
      table.render_unless_empty(style),
      hot_paths_table("hot paths, CPU", totals.cpu_seconds_by_kind, style),
      hot_paths_table("hot paths, device", totals.device_seconds_by_kind, style)};
  if (shown < totals.operators.size()) {
    parts[0] += fmt::format("and {} more; --top lists them\n", totals.operators.size() - shown);
  }
  std::erase(parts, "");
  return join(parts, "\n");
}

std::string trace_json(const TraceTotals& totals) {
  Json operators = Json::array();
  for (const auto& [name, is_kernel, op] : totals.operators) {
    operators.push_back({{"name", name},
                         {"class", classify_operator(name)},
                         {"kernel", is_kernel},
                         {"calls", op.calls},
                         {"cpu_time_us", op.total_ns / 1e3},
                         {"self_cpu_time_us", op.self_ns / 1e3},
                         {"device_time_us", op.device_ns / 1e3},
                         {"self_device_time_us", op.self_device_ns / 1e3}});
  }
  return json_text({{"ops", std::move(operators)},
                    {"hot_paths", hot_paths_json(totals.cpu_seconds_by_kind)},
                    {"device_hot_paths", hot_paths_json(totals.device_seconds_by_kind)}});
}

}  // namespace shardprof
