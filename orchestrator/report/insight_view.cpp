#include "orchestrator/report/insight_view.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/results/operators.hpp"

namespace shardprof {
namespace {

std::string size_cell(std::uint64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

template <typename Visit>
void for_each_row(const Results& results, const Visit& visit) {
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) visit(layers_cell(range), row.insight);
  }
}

Table operators_table(const std::string& place_title) {
  return Table({{place_title, Look::number},
                {"operator"},
                {"calls", Look::number},
                {"self", Look::number},
                {"total", Look::number},
                {"device", Look::number, Table::unless_empty},
                {"GFLOP/s", Look::number, Table::unless_empty},
                {"module", Look::text, Table::unless_empty},
                {"inputs"}});
}

void add_operator(Table& table, const std::string& place, const Operator& op) {
  const double seconds = op.device_s > 0 ? op.device_s : op.total_s;
  const double gflops = static_cast<double>(op.flops) / 1e9;
  table.add({place, op.name, std::to_string(op.calls), format_seconds(op.self_s),
             format_seconds(op.total_s), op.device_s > 0 ? format_seconds(op.device_s) : "",
             gflops > 0 && seconds > 0 ? fmt::format("{:.1f}", gflops / seconds) : "", op.module,
             join(op.input_shapes, " ", [](const Shape& shape) { return to_string(shape); })});
}

void add_tensor_phase(Table& table, std::string layers, const TensorPhase& phase) {
  const auto& on_device = phase.device_allocated_bytes;
  std::vector<std::string> cells{std::move(layers), phase.name, size_cell(phase.reachable_bytes),
                                 size_cell(phase.allocated_bytes),
                                 on_device ? size_cell(*on_device) : ""};
  if (phase.added.empty() && phase.removed.empty()) table.add(cells);
  for (const auto& [sign, groups] : {std::pair{'+', &phase.added}, {'-', &phase.removed}}) {
    for (const TensorGroup& group : *groups) {
      cells.insert(cells.end(), {fmt::format("{}{}", sign, group.count), size_cell(group.bytes),
                                 to_string(group.shape), group.dtype, group.device});
      table.add(std::exchange(cells, {"", "", "", "", ""}));
    }
  }
}

}  // namespace

std::string hot_paths_table(const std::string& title,
                            const std::map<std::string, double>& seconds_by_kind,
                            const std::string& dtype, const Style& style) {
  constexpr int bar_width = 10;
  Table table(
      {{title}, {"time", Look::number}, {"share", Look::number}, {"", Look::bar}, {"advice"}});
  for (const HotPath& path : find_hot_paths(seconds_by_kind, dtype)) {
    table.add({path.title, format_seconds(path.seconds), fmt::format("{:.1f}%", 100 * path.share),
               style.bar(path.share, bar_width), path.advice});
  }
  return table.render_unless_empty(style);
}

std::string model_operators_table(const Results& results, const Style& style) {
  constexpr std::size_t most_listed = 8;
  const ModelOperators model = sum_operators(results);
  if (model.ranked.empty()) return "";
  Table table = operators_table("slowest in");
  for (std::size_t i = 0; i < std::min(most_listed, model.ranked.size()); ++i) {
    add_operator(table, fmt::format("layer {}", model.ranked[i].slowest_layer), model.ranked[i].op);
  }
  const std::string title = model.layers == results.layers
                                ? "hot paths"
                                : "hot paths of " + counted(model.layers, "layer");
  return hot_paths_table(title, model.seconds_by_kind, results.dtype, style) + "\n" +
         table.render(style) + (model.is_partial ? std::string(partial_operators_note) + "\n" : "");
}

std::string row_operators_table(const Results& results, const Style& style) {
  Table table = operators_table("layers");
  for_each_row(results, [&](std::string layers, const Insight& insight) {
    if (!insight.operators) return;
    for (const Operator& op : insight.operators->top)
      add_operator(table, std::exchange(layers, ""), op);
  });
  return table.render_unless_empty(style);
}

std::string memory_phases_table(const Results& results, const Style& style) {
  Table table({{"layers", Look::number},
               {"before load", Look::number},
               {"loaded", Look::number},
               {"after passes", Look::number},
               {"released", Look::number},
               {"trimmed", Look::number},
               {"growth a pass", Look::number, Table::unless_empty},
               {"", Look::text, Table::unless_empty}});
  for_each_row(results, [&](const std::string& layers, const Insight& insight) {
    if (!insight.phases) return;
    const auto& [before, loaded, passed, released, trimmed] = *insight.phases;
    table.add({layers, size_cell(before), size_cell(loaded), size_cell(passed), size_cell(released),
               size_cell(trimmed),
               insight.growth ? format_bytes(insight.growth->bytes_per_pass) : "",
               insight.leaks() ? "leaking" : ""});
  });
  return table.render_unless_empty(style);
}

std::string tensors_table(const Results& results, const Style& style) {
  Table table({{"layers", Look::number},
               {"phase"},
               {"reachable", Look::number},
               {"allocated", Look::number},
               {"on device", Look::number, Table::unless_empty},
               {"count", Look::number},
               {"size", Look::number},
               {"shape"},
               {"dtype"},
               {"device"}});
  for_each_row(results, [&](std::string layers, const Insight& insight) {
    for (const TensorPhase& phase : insight.tensors) {
      add_tensor_phase(table, std::exchange(layers, ""), phase);
    }
  });
  return table.render_unless_empty(style);
}

}  // namespace shardprof
