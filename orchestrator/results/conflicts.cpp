#include "orchestrator/results/conflicts.hpp"

#include <fmt/format.h>

#include "common/text.hpp"

namespace shardprof {
namespace {

/// PipeEdge writes the type of the input, so an integer type for a model that takes token ids.
bool knows_dtype(const Results& results) {
  return !results.dtype.empty() &&
         (results.dtype != "torch.int64" || results.settings.find("model_hash") != nullptr);
}

std::string shapes_text(const std::vector<Shape>& shapes) {
  return "[" + join(shapes, ", ", [](const Shape& shape) { return to_string(shape); }) + "]";
}

std::string inputs_text(const Inputs& inputs) {
  if (!inputs.sha256.empty()) return "a file with SHA-256 " + inputs.sha256;
  return join(inputs.tensors, ", ",
              [](const TensorSpec& spec) { return spec.dtype + to_string(spec.dims); });
}

using Shapes = std::map<int, std::vector<Shape>>;

/// The shapes that enter each layer, by all that the results say of it or of the layer before.
Shapes shapes_at_cuts(const Results& results) {
  Shapes shapes;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      shapes.emplace(range.first, row.shape_in);
      shapes.emplace(range.last + 1, row.shape_out);
    }
  }
  for (const auto& [layer, inputs] : results.inputs) {
    std::vector<Shape> given;
    given.reserve(inputs.tensors.size());
    for (const TensorSpec& spec : inputs.tensors) {
      given.push_back(sample_shape(sizes_at(spec, results.batch_size), results.batch_size, &spec));
    }
    shapes.emplace(layer, std::move(given));
  }
  return shapes;
}

void adopt_keys(yaml::Node& node, const yaml::Node& other) {
  for (const yaml::Node& item : other.items) {
    if (node.find(item.key) == nullptr) node.set(item.key, item);
  }
}

}  // namespace

std::vector<Conflict> find_conflicts(const Results& first, const Results& second) {
  std::vector<Conflict> conflicts;
  const auto compare = [&](const std::string& what, const auto& a, const auto& b) {
    if (a != b) conflicts.push_back({what, fmt::to_string(a), fmt::to_string(b)});
  };
  const auto compare_recorded = [&](const std::string& what, yaml::Node Results::* part,
                                    std::string_view key) {
    const yaml::Node* a = (first.*part).find(key);
    const yaml::Node* b = (second.*part).find(key);
    if (a != nullptr && b != nullptr) compare(what, trim(a->scalar), trim(b->scalar));
  };

  compare("model name", first.model_name, second.model_name);
  compare_recorded("model hash", &Results::settings, "model_hash");
  if (knows_dtype(first) && knows_dtype(second)) compare("dtype", first.dtype, second.dtype);
  compare("batch size", first.batch_size, second.batch_size);
  compare("layer count", first.layers, second.layers);
  compare_recorded("device", &Results::settings, "device");
  compare_recorded("threads", &Results::settings, "threads");
  compare_recorded("CPU", &Results::system, "cpu");
  compare_recorded("architecture", &Results::system, "architecture");
  compare_recorded("cores", &Results::system, "cores");
  compare_recorded("accelerator", &Results::system, "accelerator");
  if (!conflicts.empty()) return conflicts;  // shapes would then differ as a matter of course

  for (const auto& [layer, inputs] : first.inputs) {
    const auto other = second.inputs.find(layer);
    if (other == second.inputs.end()) continue;
    compare(fmt::format("inputs of layer {}", layer), inputs_text(inputs),
            inputs_text(other->second));
  }
  const Shapes others = shapes_at_cuts(second);
  for (const auto& [layer, shapes] : shapes_at_cuts(first)) {
    const auto other = others.find(layer);
    if (other == others.end() || !conflicts.empty()) continue;
    compare(layer == 1 ? "shapes into layer 1" : fmt::format("shapes out of layer {}", layer - 1),
            shapes_text(shapes), shapes_text(other->second));
  }
  return conflicts;
}

std::string describe_conflicts(const std::vector<Conflict>& conflicts, const std::string& first,
                               const std::string& second) {
  return join(conflicts, "; ", [&](const Conflict& conflict) {
    return fmt::format("{}: {} in {}, {} in {}", conflict.what, conflict.first, first,
                       conflict.second, second);
  });
}

void adopt_description(Results& results, const Results& other) {
  if (!knows_dtype(results)) results.dtype = other.dtype;
  results.model_name = other.model_name;
  results.batch_size = other.batch_size;
  results.layers = other.layers;
  adopt_keys(results.system, other.system);
  adopt_keys(results.settings, other.settings);
  adopt_keys(results.source, other.source);
  results.inputs.insert(other.inputs.begin(), other.inputs.end());
}

}  // namespace shardprof
