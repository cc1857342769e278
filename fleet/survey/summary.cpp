#include "fleet/survey/summary.hpp"

#include <fmt/format.h>

#include "fleet/survey/links.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/sums.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof::fleet {

std::string summary_table(const std::vector<DeviceGroup>& groups, const Census& census,
                          const Style& style) {
  using Look = Table::Look;
  Table table({{"host"},
               {"type"},
               {"rows", Look::number},
               {"all layers", Look::number},
               {"common layers", Look::number, Table::unless_empty},
               {"memory", Look::number},
               {"bandwidth", Look::number, Table::unless_empty},
               {"latency", Look::number, Table::unless_empty}});
  for (const DeviceGroup& group : groups) {
    const Results& results =
        group.store.saved() != nullptr ? *group.store.saved() : group.description;
    const std::string total = is_whole(group)
                                  ? format_seconds(sum_layers(results, {1, results.layers}).stage_s)
                                  : "incomplete";
    for (const int rank : group.ranks) {
      const HostRecord& host = census.hosts[rank];
      const auto is_its = [&](const auto& row) { return row.second.host == host.name; };
      const auto end = own_end(host.name, census.links);
      table.add({host.name, group.type,
                 std::to_string(std::ranges::count_if(results.layer_rows, is_its)), total,
                 host.common_s ? format_seconds(*host.common_s) : "",
                 format_bytes(host.memory_bytes), end ? format_bandwidth(end->bytes_per_s) : "",
                 end ? format_seconds(end->latency_s) : ""});
    }
  }
  const Results& model = groups.front().description;
  const std::string heading = fmt::format("{}: {}, batch {}", printable(model.model_name),
                                          counted(model.layers, "layer"), model.batch_size);
  return style.bold(heading) + "\n\n" + table.render(style);
}

}  // namespace shardprof::fleet
