#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/row_keys.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using yaml::Node;

/// Our keys in our order, then those of `source` that we do not have.
Node with_other_keys(Node ours, const Node& source) {
  ours.fill_from(source);
  return ours;
}

void put(Node& node, const char* key, const std::optional<double>& value) {
  if (value) node.set(key, yaml::number(*value));
}
void put(Node& node, const char* key, const std::optional<std::uint64_t>& value) {
  if (value) node.set(key, bytes_to_yaml(*value));
}
void put(Node& node, const char* key, const std::vector<double>& values) {
  if (!values.empty()) node.set(key, yaml::list_of(values, yaml::number));
}

template <typename Owner, typename Keys>
void put_keys(Node& node, const Keys& keys, const Owner& owner) {
  for (const auto& [name, field] : keys) put(node, name, owner.*field);
}

Node range_to_yaml(const LayerRange& range) {
  Node node;
  node.set("layer_start", yaml::integer(range.first));
  node.set("layer_end", yaml::integer(range.last));
  return node;
}

Node layer_to_yaml(const LayerRange& range) {
  Node node;
  node.set("layer", yaml::integer(range.first));
  return node;
}

Node timing_to_yaml(const Row& row) {
  const Summary summary = summarise(row.samples.total_s);
  Node node;
  put_keys(node, row_keys::samples, row.samples);
  for (const auto& [key, value] : {std::pair{"mean", summary.mean},
                                   {"stddev", summary.stddev},
                                   {"min", summary.min},
                                   {"max", summary.max},
                                   {"p50", summary.p50},
                                   {"p90", summary.p90},
                                   {"p95", summary.p95},
                                   {"p99", summary.p99},
                                   {"ci_low", summary.median.low},
                                   {"ci_high", summary.median.high},
                                   {"ci_level", summary.median.level}}) {
    node.set(key, yaml::number(value));
  }
  const Node* before = row.source.find("timing");
  return before != nullptr ? with_other_keys(std::move(node), *before) : node;
}

Node row_to_yaml(Node node, const Row& row) {
  if (!row.name.empty()) node.set("name", yaml::text(row.name));
  node.set("shape_in", shapes_to_yaml(row.shape_in));
  node.set("shape_out", shapes_to_yaml(row.shape_out));
  node.set("memory", yaml::number(row.memory_mb));
  node.set("time", yaml::number(row.time_s));
  put_keys(node, row_keys::parts, row);
  put_keys(node, row_keys::queued, row);
  if (!row.from_pipeedge() || !row.complete) node.set("complete", yaml::boolean(row.complete));
  if (row.outdated) node.set("outdated", yaml::boolean(true));
  if (row.weights_bytes) {
    node.set("weights_bytes", bytes_to_yaml(*row.weights_bytes));
    node.set("shared_weights", shared_weights_to_yaml(row.shared_weights));
  }
  put_keys(node, row_keys::peaks, row);
  put_keys(node, row_keys::reserved, row);
  put_keys(node, row_keys::overhead, row);
  put_keys(node, row_keys::transfers, row);
  put_keys(node, row_keys::start_up, row);
  put_keys(node, row_keys::warm_up, row);
  if (row.group) {
    Node& group = node.set("group", yaml::map());
    group.set("number", yaml::integer(row.group->number));
    group.set("reference_layer", yaml::integer(row.group->reference_layer));
    group.set("reference_time", yaml::number(row.group->reference_s));
  }
  if (!row.host.empty()) node.set("measured_on", yaml::text(row.host));
  if (!row.samples.total_s.empty()) node.set("timing", timing_to_yaml(row));
  put_insight(node, row.insight, row.in_stage_s());
  return with_other_keys(std::move(node), row.source);
}

Node rows_to_yaml(const Rows& rows, Node (*key_to_yaml)(const LayerRange&)) {
  return yaml::list_of(
      rows, [&](const auto& entry) { return row_to_yaml(key_to_yaml(entry.first), entry.second); });
}

Node settings_to_yaml(const Results& results) {
  Node settings = results.settings;
  if (!results.labels.items.empty()) settings.set("labels", results.labels);
  if (results.inputs.empty()) return settings;
  Node& by_layer = settings.set("inputs", yaml::map());
  for (const auto& [layer, inputs] : results.inputs) {
    Node node;
    if (!inputs.file.empty()) {
      node.set("file", yaml::text(inputs.file));
      node.set("sha256", yaml::text(inputs.sha256));
    }
    if (!inputs.shapes.empty()) {
      node.set("shapes", yaml::list_of(inputs.shapes, [](const TensorSpec& spec) {
                 return yaml::text(shape_text(spec));
               }));
    }
    node.set("tensors", specs_to_yaml(inputs.tensors));
    by_layer.set(layer, with_other_keys(std::move(node), inputs.source));
  }
  return settings;
}

}  // namespace

Node results_to_yaml(const Results& results) {
  Node root;
  root.set("format_version", yaml::integer(results_format_version));
  root.set("model_name", yaml::text(results.model_name));
  root.set("dtype", yaml::text(results.dtype));
  root.set("batch_size", yaml::integer(results.batch_size));
  root.set("layers", yaml::integer(results.layers));
  root.set("system", results.system);
  root.set("settings", settings_to_yaml(results));
  if (!results.runtime.items.empty()) root.set("runtime", results.runtime);
  root.set("profile_data", rows_to_yaml(results.layer_rows, layer_to_yaml));
  root.set("ranges", rows_to_yaml(results.range_rows, range_to_yaml));
  root.set("failures", yaml::list_of(results.failures, [](const auto& entry) {
             Node node = range_to_yaml(entry.first);
             node.set("cause", yaml::text(entry.second.cause));
             put_keys(node, row_keys::samples, entry.second.samples);
             return with_other_keys(std::move(node), entry.second.source);
           }));
  root.fill_from(results.source);
  if (!results.structure.empty() && root.section("structure").items.empty()) {
    root.set("structure", yaml::list_of(results.structure, structure_to_yaml));
  }
  if (!results.timeline.empty()) root.set("timeline", timeline_to_yaml(results.timeline));
  return root;
}

}  // namespace shardprof
