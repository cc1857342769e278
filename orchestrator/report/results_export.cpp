// Results as JSON and CSV, for other programs.

#include <fmt/format.h>

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Kind = yaml::Node::Kind;

Json plain_to_json(const std::string& scalar) {
  const std::string word = lower_case(scalar);
  if (word == "true" || word == "false") return word == "true";
  if (word.find_first_of(".e") == std::string::npos) {
    if (const auto integer = parse_integer(scalar)) return *integer;
  }
  if (const auto number = parse_number(scalar)) return *number;
  return scalar;
}

Json node_to_json(const yaml::Node& node) {
  if (node.kind == Kind::null) return nullptr;
  if (node.kind == Kind::text) return node.scalar;
  if (node.kind == Kind::plain) return plain_to_json(node.scalar);
  Json container = node.kind == Kind::list ? Json::array() : Json::object();
  for (const yaml::Node& item : node.items) {
    if (node.kind == Kind::list) {
      container.push_back(node_to_json(item));
    } else {
      container[item.key] = node_to_json(item);
    }
  }
  return container;
}

std::string text_field(const std::string& value) {
  std::string text = valid_utf8(value);
  // A spreadsheet would run it as a formula; the apostrophe makes it text.
  const std::string start = trim(text).substr(0, 1) + text.substr(0, 1);
  if (start.find_first_of("=+-@\t\r") != std::string::npos) text.insert(0, "'");
  if (text.find_first_of("\",;\t\r\n") == std::string::npos) return text;
  return '"' + join(split(text, '"'), "\"\"") + '"';
}

/// A line's cells, by column.
using Cells = std::vector<std::pair<std::string, std::string>>;

/// Scripts may count on the order of these. Other numbers of a row come after them.
const std::vector<std::string> first_columns = split(
    "layer,layer_start,layer_end,name,time,memory,weights_bytes,bytes_in,bytes_out,samples,"
    "complete,"
    "compute_time,copy_in_time,copy_out_time,peak_bytes,peak_rss_bytes,device_weights_bytes,"
    "device_peak_bytes,load_time,first_pass_time,ci_low,ci_high,ci_level,overhead_bytes,flops,"
    "backward_time,saved_bytes,launch_time,device_time",
    ',');

template <typename Owner, typename Value>
void add_cells(Cells& cells, const Owner& owner, const Field<Owner, Value>& field) {
  const Value& value = owner.*field.member;
  if constexpr (std::is_same_v<Value, double>) {
    cells.emplace_back(field.key, fmt::to_string(value));
  } else if constexpr (requires {
                         requires std::is_arithmetic_v<typename Value::value_type>;
                         *value;
                       }) {
    cells.emplace_back(field.key, value ? fmt::to_string(*value) : "");
  }
}

template <typename Owner, typename Value>
void add_cells(Cells& cells, const Owner& owner, const InlinedField<Owner, Value>& field) {
  if constexpr (Stored<Value>) {
    for_each_field<Value>([&](const auto& inner) { add_cells(cells, owner.*field.member, inner); });
  }
}

Cells cells_of(const std::string& layer, const LayerRange& range, const Row& row) {
  const MedianInterval interval = interval_of(row, row.samples.total_s, row.time_s);
  const auto if_sampled = [&](double value) {
    return row.samples.empty() ? "" : fmt::to_string(value);
  };
  const auto& operators = row.insight.operators;
  Cells cells{{"layer", layer},
              {"layer_start", std::to_string(range.first)},
              {"layer_end", std::to_string(range.last)},
              {"name", text_field(row.name)},
              {"samples", std::to_string(row.samples.total_s.size())},
              {"complete", fmt::to_string(row.complete)},
              {"ci_low", if_sampled(interval.low)},
              {"ci_high", if_sampled(interval.high)},
              {"ci_level", if_sampled(interval.level)},
              {"flops", operators ? std::to_string(operators->flops) : ""}};
  for_each_field<Row>([&](const auto& field) { add_cells(cells, row, field); });
  // The first is no figure of the layer, and the others come later in a line.
  std::erase_if(cells, [](const auto& cell) {
    return cell.first == "warmup_passes" || cell.first == "same_as" ||
           cell.first.starts_with("kv_") || cell.first == "forward_time" ||
           cell.first == "optimizer_time";
  });
  std::ranges::stable_sort(
      cells, {}, [](const auto& cell) { return std::ranges::find(first_columns, cell.first); });
  return cells;
}

/// So that lines from several files can be told apart.
Cells run_cells(const Results& results) {
  return {{"model_name", text_field(results.model_name)},
          {"batch_size", std::to_string(results.batch_size)},
          {"threads", results.settings.threads.text()},
          {"dtype", results.dtype},
          {"device", text_field(results.settings.device.text())}};
}

/// Each point has two columns, named as in "decode_4_640_time" by its batch and its context.
Cells generation_cells(const Results& results, const Row& row) {
  if (!results.generation) return {};
  const auto text = [](const auto& value) { return value ? std::to_string(*value) : ""; };
  const std::vector<Workload> workloads = results.measured_workloads();
  Cells cells{{"context", std::to_string(workloads[0].context)},
              {"kv_bytes_per_token", text(row.kv_bytes_per_token)},
              {"kv_window", text(row.kv_window)}};
  for (const Workload& workload : std::span(workloads).subspan(1)) {
    const auto point = std::ranges::find(row.points, workload, &WorkloadPoint::workload);
    const bool has_it = point != row.points.end();
    const std::string name =
        fmt::format("{}_{}_{}{}", phase_of(workload), workload.batch, workload.context,
                    workload.without_flash ? "_without_flash" : "");
    cells.emplace_back(name + "_time", has_it ? fmt::to_string(point->time_s) : "");
    cells.emplace_back(name + "_peak_bytes", has_it ? std::to_string(point->peak_bytes) : "");
  }
  return cells;
}

Cells training_cells(const Results& results, const Row& row) {
  if (!results.training) return {};
  Cells cells{{"forward_time", fmt::to_string(row.forward_s.value_or(0))},
              {"optimizer_time", fmt::to_string(row.optimizer_s.value_or(0))}};
  for (const yaml::Node& item : to_yaml(row.training.value_or(TrainingMemory{})).items) {
    if (item.is_scalar()) cells.emplace_back(item.key, item.scalar);
  }
  return cells;
}

Cells phase_cells(const Insight& insight) {
  Cells cells;
  for_each_field<MemoryPhases>([&](const auto& field) {
    cells.emplace_back(field.key,
                       insight.phases ? std::to_string(*insight.phases.*field.member) : "");
  });
  cells.emplace_back("growth_per_pass_bytes",
                     insight.growth ? fmt::format("{:.0f}", insight.growth->bytes_per_pass) : "");
  cells.emplace_back("leaking", insight.growth ? fmt::to_string(insight.leaks()) : "");
  return cells;
}

/// They are empty if there is no operator.
Cells operator_cells(const Operator* op) {
  const Operator& shown = op != nullptr ? *op : Operator{};
  Cells cells;
  for (const yaml::Node& item : to_yaml(shown).items) {
    const std::string text =
        item.is_scalar()
            ? item.scalar
            : join(shown.input_shapes, " ", [](const Shape& shape) { return to_string(shape); });
    cells.emplace_back("op_" + item.key, op != nullptr ? text_field(text) : "");
  }
  return cells;
}

Cells joined(Cells cells, const Cells& more) {
  cells.insert(cells.end(), more.begin(), more.end());
  return cells;
}

std::vector<Cells> lines_of(const Results& results, const Details& details,
                            const std::string& layer, const LayerRange& range, const Row& row) {
  const auto& operators = row.insight.operators;
  Cells cells =
      joined(joined(cells_of(layer, range, row), run_cells(results)),
             {{"heaviest_module", text_field(row.heaviest_module)},
              {"flops_leave_out", operators ? text_field(join(operators->uncounted, " ")) : ""}});
  cells = joined(joined(cells, generation_cells(results, row)), training_cells(results, row));
  const auto is_copy = [](const auto& entry) { return entry.second.same_as.has_value(); };
  if (std::ranges::any_of(results.layer_rows, is_copy))
    cells.emplace_back("same_as", row.same_as ? std::to_string(*row.same_as) : "");
  if (results.is_of_stand_in()) cells.emplace_back("stand_in", "true");
  if (details.memory) cells = joined(cells, phase_cells(row.insight));
  if (!details.operators) return {cells};
  if (!operators || operators->top.empty()) return {joined(cells, operator_cells(nullptr))};
  std::vector<Cells> lines;
  for (const Operator& op : operators->top) lines.push_back(joined(cells, operator_cells(&op)));
  return lines;
}

Cells part_cells(const Results& results, const ModelPart& part) {
  return joined({{"part", text_field(part.name)},
                 {"layer_start", part.layers.empty() ? "" : std::to_string(*part.layers.begin())},
                 {"layer_end", part.layers.empty() ? "" : std::to_string(*part.layers.rbegin())},
                 {"layers", std::to_string(part.layers.size())},
                 {"time", fmt::to_string(part.sum.stage_s)},
                 {"memory_bytes", std::to_string(part.sum.memory_bytes)}},
                run_cells(results));
}

}  // namespace

std::string results_json(const Results& results, const Details& details) {
  Json json = node_to_json(results_to_yaml(results));
  if (details.parts) {
    json["parts"] = Json::array();
    for (const auto& [name, layers, sum] : find_parts(results)) {
      json["parts"].push_back({{"name", name},
                               {"layers", layers},
                               {"time", sum.stage_s},
                               {"memory_bytes", sum.memory_bytes}});
    }
  }
  return json_text(json);
}

std::string results_csv(const Results& results, const Details& details) {
  const auto titles = [](const Cells& cells) {
    return join(cells, ",", std::mem_fn(&Cells::value_type::first)) + "\n";
  };
  const auto line = [](const Cells& cells) {
    return join(cells, ",", std::mem_fn(&Cells::value_type::second)) + "\n";
  };
  if (details.parts) {
    return titles(part_cells(results, {})) +
           join(find_parts(results), "",
                [&](const ModelPart& part) { return line(part_cells(results, part)); });
  }
  std::string text = titles(lines_of(results, details, "", {}, {}).front());
  for (const auto& [range, row] : results.layer_rows) {
    text += join(lines_of(results, details, std::to_string(range.first), range, row), "", line);
  }
  for (const auto& [range, row] : results.range_rows)
    text += join(lines_of(results, details, "", range, row), "", line);
  return text;
}

}  // namespace shardprof
