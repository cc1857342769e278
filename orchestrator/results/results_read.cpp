#include <fmt/format.h>

#include <algorithm>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/io/document.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/row_keys.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using yaml::Node;

int read_count(const Node& node, int least, int most) {
  return static_cast<int>(node.as_int(least, most));
}

void read_value(const Node& node, std::optional<double>& value) { value = node.as_quantity(); }
void read_value(const Node& node, std::optional<std::uint64_t>& value) { value = read_bytes(node); }
void read_value(const Node& node, std::vector<double>& value) {
  value = yaml::read_list(node, std::mem_fn(&Node::as_quantity));
}

/// Takes the keys out of `node`, or they would be kept as unknown ones when the row is replaced.
/// Samples also take many times the memory as nodes.
template <typename Owner, typename Keys>
void take_keys(Node& node, const Keys& keys, Owner& owner) {
  for (const auto& [name, field] : keys) {
    if (const Node* value = node.find(name)) read_value(*value, owner.*field);
    node.erase(name);
  }
}

/// In a list on one line, a decimal comma reads as two whole numbers. The statistics give that
/// away.
void check_samples(const Row& row, const Node& timing) {
  const Node& samples = timing.section("samples");
  const auto is_whole = [](const Node& item) {
    return item.scalar.find_first_of(".eE") == std::string::npos;
  };
  if (std::ranges::none_of(samples.items, is_whole)) return;
  const auto differs = [](double found, double stated) {
    return std::abs(found - stated) > 0.01 * stated;
  };
  const auto contradicts = [&](const char* key, double found) {
    return timing.find(key) != nullptr && differs(found, timing.at(key).as_quantity());
  };
  const Summary summary = summarise(row.samples.total_s);
  if (differs(summary.p50, row.time_s) || contradicts("min", summary.min) ||
      contradicts("max", summary.max)) {
    throw yaml::BadValue(samples.line,
                         "samples do not match the row's time and statistics; write each with a "
                         "decimal point, not a comma");
  }
}

Row read_row(const Node& node, int layers) {
  const Node* complete = node.find("complete");
  const Node* outdated = node.find("outdated");
  Row row{.name = node.text_or("name", ""),
          .shape_in = read_shapes(node.at("shape_in")),
          .shape_out = read_shapes(node.at("shape_out")),
          .memory_mb = node.at("memory").as_quantity(),
          .time_s = node.at("time").as_quantity(),
          .complete = complete == nullptr || complete->as_bool(),
          .outdated = outdated != nullptr && outdated->as_bool(),
          .shared_weights = read_shared_weights(node.section("shared_weights")),
          .source = node};
  if (const Node* weights = node.find("weights_bytes")) read_value(*weights, row.weights_bytes);
  take_keys(row.source, row_keys::parts, row);
  take_keys(row.source, row_keys::queued, row);
  take_keys(row.source, row_keys::peaks, row);
  take_keys(row.source, row_keys::reserved, row);
  take_keys(row.source, row_keys::overhead, row);
  take_keys(row.source, row_keys::transfers, row);
  take_keys(row.source, row_keys::start_up, row);
  take_keys(row.source, row_keys::warm_up, row);
  row.insight = take_insight(row.source);
  if (const Node* group = node.find("group")) {
    row.group = {read_count(group->at("number"), 1, std::numeric_limits<int>::max()),
                 read_count(group->at("reference_layer"), 1, layers),
                 group->at("reference_time").as_quantity()};
  }
  row.source.erase("group");
  row.host = node.text_or("measured_on", "");
  row.source.erase("measured_on");
  row.source.erase("outdated");
  if (Node timing = node.section("timing"); !timing.section("samples").as_list().empty()) {
    take_keys(timing, row_keys::samples, row.samples);
    row.source.set("timing", std::move(timing));
    check_samples(row, node.at("timing"));
  }
  return row;
}

LayerRange read_layer(const Node& node, int layers) {
  const int layer = read_count(node.at("layer"), 1, layers);
  return {layer, layer};
}

LayerRange read_range(const Node& node, int layers) {
  const int first = read_count(node.at("layer_start"), 1, layers);
  return {first, read_count(node.at("layer_end"), first, layers)};
}

Rows read_rows(const Node& list, int layers, LayerRange (*read_key)(const Node&, int)) {
  Rows rows;
  for (const Node& node : list.as_list()) {
    const LayerRange range = read_key(node, layers);
    const auto [earlier, is_new] = rows.emplace(range, read_row(node, layers));
    if (!is_new) {
      throw yaml::BadValue(node.line, fmt::format("a duplicate row for {}; the first is on line {}",
                                                  to_string(range), earlier->second.source.line));
    }
  }
  return rows;
}

TensorSpec read_typed_shape(const Node& node) { return yaml::read_typed(node, parse_shape); }

std::map<int, Inputs> read_inputs(const Node& by_layer, int layers) {
  std::map<int, Inputs> inputs;
  for (const Node& node : by_layer.as_map()) {
    Node layer = yaml::text(node.key);
    layer.line = node.line;
    inputs[read_count(layer, 1, layers)] = {
        .tensors = read_specs(node.at("tensors")),
        .shapes = yaml::read_list(node.section("shapes"), read_typed_shape),
        .file = node.text_or("file", ""),
        .sha256 = node.text_or("sha256", ""),
        .source = node};
  }
  return inputs;
}

/// PipeEdge's files have no closing comment. They end in a time of full precision and a line break,
/// so one that lacks both was cut within that number.
void check_last_time(const std::string& text, const Rows& rows) {
  constexpr std::size_t full_precision = 12;
  const std::string last_line = text.substr(text.find_last_of("\r\n") + 1);
  if (rows.empty() || !trim(last_line).starts_with("time:")) return;
  const auto is_precise = [](const Rows::value_type& entry) {
    return entry.second.source.at("time").scalar.size() >= full_precision;
  };
  const Row& last = rows.rbegin()->second;
  if (last.from_pipeedge() && !is_precise(*rows.rbegin()) &&
      (last.time_s == 0 || std::ranges::any_of(rows, is_precise))) {
    throw yaml::BadValue(last.source.at("time").line,
                         "the file is damaged: it ends within a number. Delete its last row");
  }
}

Node read_map(const Node& node) {
  Node copy = yaml::map();
  copy.items = node.as_map();
  return copy;
}

}  // namespace

Results parse_results(const std::string& text) {
  Node root = read_document(text, results_format_version);
  if (std::ranges::count(root.items, "profile_data", &Node::key) == 0) {
    throw yaml::BadValue(0, "profile_data is missing, so this is not a whole results file");
  }
  Results results{.model_name = root.at("model_name").as_text(),
                  .dtype = root.at("dtype").as_text(),
                  .batch_size = read_count(root.at("batch_size"), 1, limits::batch_size),
                  .layers = read_count(root.at("layers"), 1, limits::layers),
                  .system = read_map(root.section("system")),
                  .settings = read_map(root.section("settings")),
                  .labels = read_map(root.section("settings").section("labels")),
                  .runtime = read_map(root.section("runtime"))};
  for (const char* key : {"resident_bytes", "device_bytes"}) {
    if (const Node* bytes = results.runtime.find(key)) read_bytes(*bytes);
  }
  results.settings.erase("labels");
  results.inputs = read_inputs(results.settings.section("inputs"), results.layers);
  results.settings.erase("inputs");
  results.layer_rows = read_rows(root.section("profile_data"), results.layers, read_layer);
  check_last_time(text, results.layer_rows);
  results.range_rows = read_rows(root.section("ranges"), results.layers, read_range);
  for (const Node& node : root.section("failures").as_list()) {
    Failure& failure = results.failures[read_range(node, results.layers)];
    failure = {.cause = node.at("cause").as_text(), .source = node};
    take_keys(failure.source, row_keys::samples, failure.samples);
  }
  results.structure = yaml::read_list(root.section("structure"), read_structure);
  if (!results.structure.empty() && std::ssize(results.structure) != results.layers) {
    throw yaml::BadValue(root.at("structure").line, "structure must have one entry per layer");
  }
  results.timeline = read_timeline(root.section("timeline"));
  root.erase("timeline");
  root.erase("profile_data");
  root.erase("ranges");
  root.erase("failures");
  results.source = std::move(root);
  return results;
}

Results read_results(const fs::path& path) {
  return yaml::in_file(path.string(), [&] { return parse_results(read_file(path)); });
}

}  // namespace shardprof
