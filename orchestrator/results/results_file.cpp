#include "orchestrator/results/results_file.hpp"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>

#include "orchestrator/base/units.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using yaml::Node;

int read_layer_number(const Node& node, int least, int layers) {
  return static_cast<int>(node.as_int(least, layers));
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
  Row row = from_yaml<Row>(node);
  if (row.same_as) read_layer_number(node.at("same_as"), 1, layers);
  if (row.group) read_layer_number(node.at("group").at("reference_layer"), 1, layers);
  if (const Node* timing = node.find("timing")) {
    // Samples take many times the memory as nodes.
    const bool has_samples = !row.samples.empty();
    row.other.set("timing",
                  has_samples ? stored::other_keys(*timing, keys_of<Samples>()) : *timing);
    check_samples(row, *timing);
  }
  return row;
}

Node write_row(Node node, Row row) {
  if (auto& operators = row.insight.operators) {
    const std::optional<double> rate = row.insight.gflops_per_s(row.in_stage_s());
    operators->gflops_per_s = rate && std::isfinite(*rate) ? rate : std::nullopt;
  }
  Node figures = to_yaml(row);
  for (Node& item : figures.items) {
    if (item.key == "timing") item.fill_from(row.other.section("timing"));
    if (node.find(item.key) == nullptr) node.items.push_back(std::move(item));
  }
  return node;
}

LayerRange read_layer(const Node& node, int layers) {
  const int layer = read_layer_number(node.at("layer"), 1, layers);
  return {layer, layer};
}

Node write_layer(const LayerRange& range) {
  Node node;
  node.set("layer", yaml::integer(range.first));
  return node;
}

LayerRange read_range(const Node& node, int layers) {
  const int first = read_layer_number(node.at("layer_start"), 1, layers);
  return {first, read_layer_number(node.at("layer_end"), first, layers)};
}

Rows read_rows(const Node& list, int layers, LayerRange (*read_key)(const Node&, int)) {
  Rows rows;
  for (const Node& node : list.as_list()) {
    const LayerRange range = read_key(node, layers);
    const auto [earlier, is_new] = rows.emplace(range, read_row(node, layers));
    if (!is_new) {
      throw yaml::BadValue(node.line, fmt::format("a duplicate row for {}; the first is on line {}",
                                                  to_string(range), earlier->second.other.line));
    }
  }
  return rows;
}

Node write_rows(const Rows& rows, Node (*write_key)(const LayerRange&)) {
  return yaml::list_of(
      rows, [&](const auto& entry) { return write_row(write_key(entry.first), entry.second); });
}

std::map<int, Inputs> read_inputs(const Node& by_layer, int layers) {
  std::map<int, Inputs> inputs;
  for (const Node& node : by_layer.as_map()) {
    Node layer = yaml::text(node.key);
    layer.line = node.line;
    const int number = read_layer_number(layer, 1, layers);
    inputs[number] = from_yaml<Inputs>(node);
  }
  return inputs;
}

/// PipeEdge's files have no closing comment. They end in a time of full precision and a line break,
/// so one that lacks both was cut within that number.
void check_last_time(const std::string& text, const Node& list, const Rows& rows) {
  constexpr std::size_t full_precision = 12;
  const std::string last_line = text.substr(text.find_last_of("\r\n") + 1);
  if (rows.empty() || !trim(last_line).starts_with("time:")) return;
  const auto is_precise = [](const Node& row) {
    return row.at("time").scalar.size() >= full_precision;
  };
  const Row& last = rows.rbegin()->second;
  const Node& node = *std::ranges::max_element(
      list.items, {}, [](const Node& row) { return row.at("layer").as_int(1); });
  if (last.is_bare() && !is_precise(node) &&
      (last.time_s == 0 || std::ranges::any_of(list.items, is_precise))) {
    throw yaml::BadValue(node.at("time").line,
                         "the file is damaged: it ends within a number. Delete its last row");
  }
}

/// The file has a list per figure, which is far shorter than a map per moment.
Timeline read_timeline(const Node& lists) {
  refuse_unknown_keys(lists, keys_of<Moment>());
  if (!lists.items.empty()) lists.at("time");
  std::vector<Node> moments(lists.section("time").as_list().size(), {.line = lists.line});
  for (const std::string& key : keys_of<Moment>()) {
    const Node* list = lists.find(key);
    if (list == nullptr || moments.empty()) continue;
    if (list->as_list().size() != moments.size()) list->reject("as long as time");
    for (std::size_t i = 0; i < moments.size(); ++i) {
      if (list->items[i].kind != Node::Kind::null) moments[i].set(key, list->items[i]);
    }
  }
  Timeline timeline;
  std::ranges::transform(moments, std::back_inserter(timeline), from_yaml<Moment>);
  return timeline;
}

Node write_timeline(const Timeline& timeline) {
  const Node moments = to_yaml(timeline);
  Node lists;
  for (const std::string& key : keys_of<Moment>()) {
    // A reading that the device failed to give is left out or, within a list, null.
    Node list =
        yaml::list_of(moments.items, [&](const Node& moment) { return moment.section(key); });
    if (std::ranges::any_of(list.items, &Node::is_scalar)) lists.set(key, std::move(list));
  }
  return lists;
}

/// Takes the key out of the map; a null node if it is absent.
Node take_key(Node& map, const std::string& key) {
  const auto found = std::ranges::find(map.items, key, &Node::key);
  Node taken = found != map.items.end() ? std::move(*found) : Node();
  if (found != map.items.end()) map.items.erase(found);
  return taken;
}

std::vector<std::string> describe_unused_keys(const Results& results) {
  constexpr std::size_t most_named = 3;
  std::map<std::string, std::string> by_key;
  const auto add = [&](const Node& others, const Keys& known) {
    for (const Node& item : others.items) {
      if (by_key.size() == most_named || is_known_or_own(item.key, known) ||
          by_key.contains(item.key))
        continue;
      by_key[item.key] =
          fmt::format("line {}: {} It is kept, but not used; if it is your own, start it with x-",
                      item.line, describe_unknown_key(item.key, known));
    }
  };
  const auto add_of = [&]<typename Part>(const Part& part) { add(part.other, keys_of<Part>()); };
  add_of(results);
  add_of(results.system);
  add_of(results.settings);
  add_of(results.runtime);
  for (const auto& [layer, inputs] : results.inputs) add_of(inputs);
  for (const auto& [range, failure] : results.failures) add_of(failure);
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      add_of(row);
      add(row.other.section("timing"), timing_keys());
    }
  }
  std::vector<std::string> warnings;
  warnings.reserve(by_key.size());
  for (const auto& [key, warning] : by_key) warnings.push_back(warning);
  return warnings;
}

/// Without these a plan would leave out the cache, or take one token's time for a prompt's.
void check_generation(const Results& results, const Node& root, const Node& layer_rows) {
  const bool has_cache = std::ranges::any_of(layer_rows.as_list(), [](const Node& row) {
    return row.find("kv_bytes_per_token") != nullptr;
  });
  if (!results.generation && !has_cache && !results.under_llama_cpp() &&
      !results.has_both_attentions())
    return;
  const Node& described = root.at("generation");
  const Generation& generation = results.generation.value();
  if (generation.context < generation.prompt + generation.gen) {
    described.at("context").reject("at least prompt + gen");
  }
  for (const Node& node : layer_rows.as_list()) {
    node.at("kv_bytes_per_token");
    const Row& row = results.layer_rows.at(read_layer(node, results.layers));
    if (!row.complete || std::ranges::count(row.points, "prefill", &WorkloadPoint::phase) > 0)
      continue;
    throw yaml::BadValue(node.line,
                         "this row has no point for a prefill; delete it, and profile again");
  }
}

/// Without these a plan would take a step for a forward pass, or leave out most of its memory.
void check_training(const Results& results, const Node& root, const Node& layer_rows) {
  const auto trains = [](const Node& row) { return row.entry("gradient_bytes") != nullptr; };
  if (!results.training && std::ranges::none_of(layer_rows.as_list(), trains)) return;
  root.at("training");
  for (const Node& row : layer_rows.as_list()) {
    for (const char* key : {"forward_time", "backward_time", "optimizer_time", "gradient_bytes",
                            "saved_bytes", "peak_bytes"})
      row.at(key);
  }
}

Results read_measurements(Node root, const std::string& text) {
  refuse_misspelt_keys(root, keys_of<Results>());
  if (std::ranges::count(root.items, "profile_data", &Node::key) == 0) {
    throw yaml::BadValue(0, "profile_data is missing, so this is not a whole results file");
  }
  const Node layer_rows = take_key(root, "profile_data");
  const Node range_rows = take_key(root, "ranges");
  const Node failures = take_key(root, "failures");
  const Node timeline = take_key(root, "timeline");
  const Node trial = take_key(root, "trial");
  auto results = from_yaml<Results>(root);
  results.trial = from_yaml<std::vector<TrialSamples>>(trial);
  const Node labels = take_key(results.settings.other, "labels");
  for (const Node& label : labels.as_map()) {
    results.labels.items.push_back(yaml::as_all_text(label));
  }
  results.inputs = read_inputs(take_key(results.settings.other, "inputs"), results.layers);
  results.layer_rows = read_rows(layer_rows, results.layers, read_layer);
  check_last_time(text, layer_rows, results.layer_rows);
  check_generation(results, root, layer_rows);
  check_training(results, root, layer_rows);
  results.range_rows = read_rows(range_rows, results.layers, read_range);
  for (const Node& node : failures.as_list()) {
    const LayerRange range = read_range(node, results.layers);
    results.failures[range] = from_yaml<Failure>(node);
  }
  results.structure = from_yaml<std::vector<Structure>>(root.section("structure"));
  if (!results.structure.empty() && std::ssize(results.structure) != results.layers) {
    throw yaml::BadValue(root.at("structure").line, "structure must have one entry per layer");
  }
  results.timeline = read_timeline(timeline);
  results.unused_keys = describe_unused_keys(results);
  return results;
}

Results parse_results_start(const std::string& text) {
  const Node start = yaml::parse_start(text);
  Results results;
  const Node* version = start.find("format_version");
  if (version != nullptr && parse_integer(version->scalar).value_or(0) > results_format_version)
    return results;
  if (const Node* layers = start.find("layers"))
    results.layers = read_layer_number(*layers, 1, limits::layers);
  if (const Node* device = start.section("settings").find("device"))
    results.settings.device.node = *device;
  return results;
}

}  // namespace

Recorded<std::string> read_device(const yaml::Node& node) {
  // Any other name may be that of a backend which a library has added.
  const std::string kind = device_kind(node.as_text());
  const bool is_numbered = !kind.empty() && kind.back() >= '0' && kind.back() <= '9' &&
                           !kind.starts_with("cpu");  // as by ggml
  const bool is_slip = !is_numbered && (kind.empty() || kind == "gpu" || is_slip_for(kind, "cpu") ||
                                        is_slip_for(kind, "cuda"));
  if (is_slip && kind != "cpu" && kind != "cuda") node.reject("a device, such as cpu or cuda:0");
  Recorded<std::string> device;
  device.set(node.as_text());
  device.node.line = node.line;
  return device;
}

std::vector<TensorSpec> read_typed_shapes(const Node& node) {
  return yaml::read_list(node,
                         [](const Node& item) { return yaml::read_typed(item, parse_shape); });
}

Node write_typed_shapes(const std::vector<TensorSpec>& shapes) {
  return yaml::list_of(shapes, [](const TensorSpec& spec) { return yaml::text(shape_text(spec)); });
}

Results parse_results(const std::string& text) {
  parse_results_start(text);
  Node root = read_document(text, results_format_version);
  Node shares = take_key(root, "shares");
  Results results = read_measurements(std::move(root), text);
  if (results.settings.tensor_parallel)
    results.settings.tensor_parallel.node.reject("set only under `shares`");
  for (const Node& node : shares.as_list()) {
    const Node& degree = node.at("settings").at("tensor_parallel");
    Results share = read_measurements(node, "");
    if (results.at_degree(share.degree()) != nullptr) degree.reject("another in each share");
    if (share.kind_text() != results.kind_text())
      throw yaml::BadValue(node.line, "this share is not of " + results.kind_text());
    std::ranges::move(std::exchange(share.unused_keys, {}),
                      std::back_inserter(results.unused_keys));
    results.put_share(std::move(share));
  }
  return results;
}

Results parse_results_of(const std::string& name, const std::string& text) {
  Results results = yaml::in_file(name, [&] { return parse_results(text); });
  for (std::string& warning : results.unused_keys) warning.insert(0, name + ": ");
  return results;
}

Results read_results(const fs::path& path) { return parse_results_of(path, read_file(path)); }

Results read_results_start(const fs::path& path) {
  if (!fs::is_regular_file(path)) return {};  // a pipe can be read only once
  return yaml::in_file(path.string(), [&] { return parse_results_start(read_file(path)); });
}

Node results_to_yaml(const Results& results) {
  Node root;
  root.set("format_version", yaml::integer(results_format_version));
  for_each_field<Results>([&](const auto& field) { stored::put(root, results, field); });
  Node& settings = *std::ranges::find(root.items, "settings", &Node::key);
  if (!results.labels.items.empty()) settings.set("labels", results.labels);
  if (!results.inputs.empty()) {
    Node& by_layer = settings.set("inputs", yaml::map());
    for (const auto& [layer, inputs] : results.inputs) by_layer.set(layer, to_yaml(inputs));
  }
  root.set("profile_data", write_rows(results.layer_rows, write_layer));
  root.set("ranges", write_rows(results.range_rows, to_yaml<LayerRange>));
  root.set("failures", yaml::list_of(results.failures, [](const auto& entry) {
             Node node = to_yaml(entry.first);
             node.fill_from(to_yaml(entry.second));
             return node;
           }));
  root.fill_from(results.other);
  if (!results.structure.empty() && root.section("structure").items.empty()) {
    root.set("structure", to_yaml(results.structure));
  }
  if (!results.trial.empty()) root.set("trial", to_yaml(results.trial));
  if (!results.timeline.empty()) root.set("timeline", write_timeline(results.timeline));
  if (!results.shares.empty()) root.set("shares", yaml::list_of(results.shares, results_to_yaml));
  return root;
}

}  // namespace shardprof
