#include "orchestrator/report/training_view.hpp"

#include <fmt/format.h>

#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/workloads/step_view.hpp"
#include "orchestrator/report/results_view.hpp"

namespace shardprof {

std::string training_layers_table(const Results& results, const Style& style) {
  Table table({{"layer", Look::number},
               {"name"},
               {"same as", Look::number, Table::unless_empty},
               {"forward", Look::number},
               {"backward", Look::number},
               {"+/-", Look::number, Table::unless_empty},
               {"optimiser", Look::number},
               {"memory", Look::number},
               {"gradients", Look::number},
               {"state", Look::number, Table::unless_empty},
               {"float32 copy", Look::number, Table::unless_empty},
               {"saved", Look::number},
               {"if recomputed", Look::number},
               {"output", Look::number}});
  TrainingSum sum;
  double time_s = 0;
  const auto size = [](std::uint64_t bytes) { return format_bytes(static_cast<double>(bytes)); };
  for (const auto& [range, row] : results.layer_rows) {
    const TrainingCost cost = TrainingCost::of(row, results.layer_row(range.first - 1));
    const double both_s = row.forward_s.value() + row.insight.backward_s.value();
    sum.add(cost, both_s, 0);
    time_s += both_s;
    table.add({std::to_string(range.first), row.label(), same_as_cell(row),
               (row.is_finished() ? "" : "*") + format_seconds(*row.forward_s),
               format_seconds(*row.insight.backward_s), margin_cell(row),
               format_seconds(row.optimizer_s.value()), format_bytes(row.memory_mb * 1e6),
               size(cost.gradient_bytes), size_if_any(cost.optimizer_bytes),
               size_if_any(cost.master_bytes), format_bytes(cost.saved_bytes),
               format_bytes(cost.recomputed_bytes), format_bytes(output_bytes(results, row))});
  }
  const LayerSum total = sum_layers(results, {1, results.layers});
  table.add({"",
             total.layers == results.layers ? "total" : fmt::format("total of {}", total.layers),
             "", total_time_cell(results, time_s * sum.forward_share()),
             total_time_cell(results, time_s * (1 - sum.forward_share())), "",
             total_time_cell(results, time_s * sum.optimizer_share()), size(total.memory_bytes),
             format_bytes(sum.gradient_bytes()), size_if_any(sum.optimizer_bytes()),
             size_if_any(sum.master_bytes()), format_bytes(sum.saved_bytes(false, 0)),
             format_bytes(sum.saved_bytes(true, 0))});
  return table.render(style);
}

}  // namespace shardprof
