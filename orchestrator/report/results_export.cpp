// Results as JSON and CSV, for other programs.

#include <fmt/format.h>

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/statistics.hpp"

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

std::string text_field(std::string text) {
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
  const MedianInterval interval = summarise(row.samples.total_s).median;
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
  // It is no figure of the layer.
  std::erase_if(cells, [](const auto& cell) { return cell.first == "warmup_passes"; });
  std::ranges::stable_sort(
      cells, {}, [](const auto& cell) { return std::ranges::find(first_columns, cell.first); });
  return cells;
}

}  // namespace

std::string results_json(const Results& results) {
  return json_text(node_to_json(results_to_yaml(results)));
}

std::string results_csv(const Results& results) {
  const auto line = [](const Cells& cells, auto part) {
    return join(cells, ",", std::mem_fn(part)) + "\n";
  };
  std::string text = line(cells_of("", {}, {}), &Cells::value_type::first);
  for (const auto& [range, row] : results.layer_rows) {
    text += line(cells_of(std::to_string(range.first), range, row), &Cells::value_type::second);
  }
  for (const auto& [range, row] : results.range_rows)
    text += line(cells_of("", range, row), &Cells::value_type::second);
  return text;
}

}  // namespace shardprof
