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

/// What enters a layer.
struct Cut {
  std::vector<Shape> shapes;
  std::optional<std::uint64_t> bytes;  // which tells types apart, as rows do not name them
};

Cut cut_of(const Inputs& inputs, int batch_size) {
  Cut cut{.bytes = 0};
  for (const TensorSpec& spec : inputs.tensors) {
    const Shape sizes = sizes_at(spec, batch_size);
    cut.shapes.push_back(sample_shape(sizes, batch_size, &spec));
    std::uint64_t bytes = element_bytes(spec.dtype);
    for (const std::int64_t size : sizes) bytes *= static_cast<std::uint64_t>(size);
    *cut.bytes += bytes;
  }
  return cut;
}

/// By all that the results say of each layer or of the one before.
std::map<int, Cut> cuts_of(const Results& results) {
  std::map<int, Cut> cuts;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      cuts.emplace(range.first, Cut{row.shape_in, row.bytes_in});
      cuts.emplace(range.last + 1, Cut{row.shape_out, row.bytes_out});
    }
  }
  for (const auto& [layer, inputs] : results.inputs) {
    cuts.emplace(layer, cut_of(inputs, results.batch_size));
  }
  return cuts;
}

/// Adds a conflict for each pair of values that differ.
struct Comparer {
  std::vector<Conflict>& conflicts;

  template <typename Value>
  void operator()(const std::string& what, const Value& a, const Value& b) const {
    if (a != b) conflicts.push_back({what, fmt::to_string(a), fmt::to_string(b)});
  }
};

}  // namespace

std::string setting_text(const yaml::Node& node) {
  if (node.is_scalar()) return node.scalar;
  const auto entry = [](const yaml::Node& item) {
    return (item.key.empty() ? "" : item.key + "=") + item.scalar;
  };
  return "{" + join(node.items, ", ", entry) + "}";
}

std::vector<Conflict> find_layer_conflicts(const Results& first, const Results& second) {
  std::vector<Conflict> conflicts;
  const Comparer compare{conflicts};
  compare("batch size", first.batch_size, second.batch_size);
  compare("layer count", first.layers, second.layers);
  const std::map<int, Cut> others = cuts_of(second);
  for (const auto& [layer, cut] : cuts_of(first)) {
    if (!others.contains(layer) || !conflicts.empty()) continue;
    const Cut& other = others.at(layer);
    const std::string place =
        layer == 1 ? "into layer 1" : fmt::format("out of layer {}", layer - 1);
    compare("shapes " + place, shapes_text(cut.shapes), shapes_text(other.shapes));
    if (conflicts.empty() && cut.bytes && other.bytes) {
      compare("bytes, and so types, " + place, *cut.bytes, *other.bytes);
    }
  }
  return conflicts;
}

std::vector<Conflict> find_conflicts(const Results& first, const Results& second) {
  std::vector<Conflict> conflicts;
  const Comparer compare{conflicts};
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
  // Two devices of one kind and name are as alike as two such machines.
  if (first.kind_of_device() != second.kind_of_device()) {
    compare_recorded("device", &Results::settings, "device");
  }
  compare_recorded("threads", &Results::settings, "threads");
  compare_recorded("CPU", &Results::system, "cpu");
  compare_recorded("architecture", &Results::system, "architecture");
  compare_recorded("cores", &Results::system, "cores");
  compare_recorded("accelerator", &Results::system, "accelerator");
  for (const yaml::Node& label : first.labels.items) {
    compare_recorded("label " + label.key, &Results::labels, label.key);
  }
  if (!conflicts.empty()) return conflicts;  // shapes would then differ as a matter of course

  for (const auto& [layer, inputs] : first.inputs) {
    const auto other = second.inputs.find(layer);
    if (other == second.inputs.end()) continue;
    compare(fmt::format("inputs of layer {}", layer), inputs_text(inputs),
            inputs_text(other->second));
  }
  return conflicts.empty() ? find_layer_conflicts(first, second) : conflicts;
}

std::vector<Conflict> find_differences(const Results& first, const Results& second) {
  std::vector<Conflict> differences;
  const auto compare = [&](yaml::Node Results::* part, std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      const yaml::Node* a = (first.*part).find(key);
      const yaml::Node* b = (second.*part).find(key);
      if (a == nullptr || b == nullptr || setting_text(*a) == setting_text(*b)) continue;
      differences.push_back({key, setting_text(*a), setting_text(*b)});
    }
  };
  compare(&Results::system, {"libtorch", "blas", "cpu_capability", "cpu_governor", "driver"});
  compare(&Results::settings, {"warmup_passes", "cpus", "cpu_quota", "environment"});
  return differences;
}

std::vector<Conflict> find_all_differences(const Results& first, const Results& second) {
  std::vector<Conflict> differences;
  const Comparer compare{differences};
  compare("model_name", first.model_name, second.model_name);
  compare("dtype", first.dtype, second.dtype);
  compare("batch_size", first.batch_size, second.batch_size);
  compare("layers", first.layers, second.layers);
  const auto inputs = [](const Results& results) {
    return results.inputs.empty() ? "-" : inputs_text(results.inputs.begin()->second);
  };
  compare("inputs", inputs(first), inputs(second));
  for (const auto part : {&Results::system, &Results::settings, &Results::labels}) {
    yaml::Node keys = first.*part;
    keys.fill_from(second.*part);
    for (const yaml::Node& item : keys.items) {
      // By default these follow the free memory, so they differ between any two runs.
      if (part == &Results::settings && item.key.ends_with("budget_bytes")) continue;
      const auto text = [&](const Results& results) {
        const yaml::Node* value = (results.*part).find(item.key);
        return value != nullptr ? setting_text(*value) : "-";
      };
      compare(item.key, text(first), text(second));
    }
  }
  return differences;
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
  for (yaml::Node Results::* part : {&Results::system, &Results::settings, &Results::labels,
                                     &Results::runtime, &Results::source}) {
    (results.*part).fill_from(other.*part);
  }
  if (results.structure.empty()) results.structure = other.structure;
  if (results.timeline.empty()) results.timeline = other.timeline;
  results.inputs.insert(other.inputs.begin(), other.inputs.end());
}

}  // namespace shardprof
