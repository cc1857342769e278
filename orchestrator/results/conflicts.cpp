#include "orchestrator/results/conflicts.hpp"

#include <fmt/format.h>
#include <set>

#include "common/text.hpp"

namespace shardprof {
namespace {

/// A file of bare rows has the type of the input, so an integer type for a model that takes token
/// ids.
bool knows_dtype(const Results& results) {
  return !results.dtype.empty() && (results.dtype != "torch.int64" || results.settings.model_hash);
}

std::string shapes_text(const std::vector<Shape>& shapes) {
  return "[" + join(shapes, ", ", [](const Shape& shape) { return to_string(shape); }) + "]";
}

std::string inputs_text(const Inputs& inputs) {
  if (!inputs.sha256.empty()) return "a file with SHA-256 " + inputs.sha256;
  return join(inputs.tensors, ", ",
              [](const TensorSpec& spec) { return spec.dtype + to_string(spec.dims); });
}

std::string job_text(const Results& results) {
  if (results.training) return to_string(*results.training);
  return results.generation ? to_string(*results.generation) : "a forward pass";
}

/// What enters a layer.
struct Cut {
  std::vector<Shape> shapes;
  std::optional<std::uint64_t> bytes;  // which tells types apart, as rows do not name them
};

Cut cut_of(const Inputs& inputs, const Workload& workload) {
  Cut cut{.bytes = 0};
  for (const TensorSpec& spec : inputs.tensors) {
    cut.shapes.push_back(sample_shape(sizes_at(spec, workload), workload.batch, &spec));
    *cut.bytes += bytes_at(spec, workload);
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
    cuts.emplace(layer, cut_of(inputs, results.workload()));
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

/// Calls `visit` with each field of the settings and the system that both record, and its values.
template <typename Visit>
void for_each_recorded(const Results& first, const Results& second, const Visit& visit) {
  const auto within = [&]<typename Part>(const Part& a, const Part& b) {
    for_each_field<Part>([&](const auto& field) {
      if (!(a.*field.member) || !(b.*field.member)) return;
      visit(field, (a.*field.member).text(), (b.*field.member).text());
    });
  };
  within(first.settings, second.settings);
  within(first.system, second.system);
}

/// By whatever else tells one model from another.
void compare_without_hashes(const Results& first, const Results& second, const Comparer& compare) {
  if (first.settings.model_commit && second.settings.model_commit)
    compare("commit", first.settings.model_commit.text(), second.settings.model_commit.text());
  for (const auto& [range, row] : first.layer_rows) {
    const Row* other = second.layer_row(range.first);
    if (other != nullptr && row.weights_bytes && other->weights_bytes && compare.conflicts.empty())
      compare("bytes of weights in " + to_string(range), *row.weights_bytes, *other->weights_bytes);
  }
}

bool have_same_hash(const Results& first, const Results& second) {
  return first.settings.model_hash &&
         first.settings.model_hash.text() == second.settings.model_hash.text();
}

/// Whether it is a setting that only tells which model was meant, which older results lack.
bool names_the_model(const std::string& key) {
  static const std::set<std::string> keys{"config_hash",  "checkpoint", "model_source",
                                          "export_dtype", "seq_len",    "trust_remote_code"};
  return keys.contains(key);
}

using Digests = std::map<std::string, std::string>;

/// A file that was missing in one of the runs cannot conflict.
void compare_checkpoints(const Results& first, const Results& second, const Comparer& compare) {
  const Digests others = second.settings.checkpoint.value_or({});
  for (const auto& [file, digest] : first.settings.checkpoint.value_or({})) {
    if (others.contains(file) && compare.conflicts.empty())
      compare("the weights in " + file, digest, others.at(file));
  }
}

}  // namespace

std::vector<Conflict> find_model_conflicts(const Results& first, const Results& second) {
  // Tracing may add small constants, which vary with the batch size and with PyTorch's version.
  constexpr double constants_share = 0.01;
  constexpr double constants_bytes = 4096;
  std::vector<Conflict> conflicts;
  const Comparer compare{conflicts};
  const Settings& a = first.settings;
  const Settings& b = second.settings;
  compare("layer count", first.layers, second.layers);
  const bool are_gguf = first.under_llama_cpp() && second.under_llama_cpp();
  if (are_gguf && a.model_hash && b.model_hash)
    compare("model hash", a.model_hash.text(), b.model_hash.text());
  if ((are_gguf && conflicts.empty()) || first.is_of_stand_in() || second.is_of_stand_in())
    compare("quantisation", a.quantisation.value_or("none"), b.quantisation.value_or("none"));
  for (const auto& [range, row] : first.layer_rows) {
    const Row* other = second.layer_row(range.first);
    if (are_gguf || !conflicts.empty()) break;
    if (other == nullptr || !row.weights_bytes || !other->weights_bytes) continue;
    const std::uint64_t one = row.measured_weights_bytes.value_or(*row.weights_bytes);
    const std::uint64_t two = other->measured_weights_bytes.value_or(*other->weights_bytes);
    const auto [less, more] = std::minmax(one, two);
    if (static_cast<double>(more - less) >
        constants_share * static_cast<double>(more) + constants_bytes)
      compare("bytes of weights in " + to_string(range), one, two);
  }
  // The hash of a PyTorch model covers its code, and so all of its configuration that matters.
  if (conflicts.empty() && a.config_hash && b.config_hash &&
      (are_gguf || !have_same_hash(first, second))) {
    compare(are_gguf ? "hash of the metadata" : "hash of config.json", a.config_hash.text(),
            b.config_hash.text());
  }
  return conflicts;
}

bool are_known_alike(const Results& first, const Results& second) {
  return first.model_name == second.model_name || have_same_hash(first, second) ||
         (first.settings.config_hash &&
          first.settings.config_hash.text() == second.settings.config_hash.text());
}

std::vector<Conflict> find_layer_conflicts(const Results& first, const Results& second) {
  std::vector<Conflict> conflicts;
  const Comparer compare{conflicts};
  if (first.kind_text() != second.kind_text() ||
      (first.training && job_text(first) != job_text(second))) {
    return {{"workload", job_text(first), job_text(second)}};
  }
  const auto runtime_of = [](const Results& one) {
    return one.settings.runtime.value_or(torchscript_name);
  };
  compare("runtime", runtime_of(first), runtime_of(second));
  if (first.under_llama_cpp() && second.under_llama_cpp()) {
    const LlamaSettings a = first.llama_settings();
    const LlamaSettings b = second.llama_settings();
    compare("--cache-type-k", a.cache_type_k, b.cache_type_k);
    compare("--cache-type-v", a.cache_type_v, b.cache_type_v);
    compare("--ubatch-size", a.micro_batch, b.micro_batch);
  }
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
  for (const auto& [range, row] : first.layer_rows) {
    const Row* other = second.layer_row(range.first);
    if (other == nullptr || !conflicts.empty()) continue;
    compare("cache per token of " + to_string(range), row.kv_bytes_per_token.value_or(0),
            other->kv_bytes_per_token.value_or(0));
  }
  return conflicts.empty() ? find_model_conflicts(first, second) : conflicts;
}

bool has_like_hashes(const Results& first, const Results& second) {
  const auto& a = first.settings.model_hash;
  const auto& b = second.settings.model_hash;
  return !a || !b ||
         a.text().starts_with(reference_hash_prefix) == b.text().starts_with(reference_hash_prefix);
}

std::vector<Conflict> find_conflicts(const Results& first, const Results& second) {
  std::vector<Conflict> conflicts;
  const Comparer compare{conflicts};
  // A model that has been moved is still the same, though its name is then another.
  const bool may_have_moved = first.settings.model_source ||
                              first.settings.model_path.text() != second.settings.model_path.text();
  if (!may_have_moved || !have_same_hash(first, second))
    compare("model name", first.model_name, second.model_name);
  compare("workload", job_text(first), job_text(second));
  // Format 1 allows a quantised model to have just its floating-point type; the hashes tell.
  if (knows_dtype(first) && knows_dtype(second)) {
    compare("dtype", first.activation_dtype(), second.activation_dtype());
  }
  compare("batch size", first.batch_size, second.batch_size);
  compare("layer count", first.layers, second.layers);
  // Two devices of one kind and name are as alike as two such machines.
  if (first.kind_of_device() != second.kind_of_device() && first.settings.device &&
      second.settings.device) {
    compare("device", first.settings.device.text(), second.settings.device.text());
  }
  for_each_recorded(first, second, [&](const auto& field, const auto& a, const auto& b) {
    const bool is_moot =
        field.key == std::string_view("model_hash") && !has_like_hashes(first, second);
    if (field.conflict_name != nullptr && !is_moot) compare(field.conflict_name, trim(a), trim(b));
  });
  if (!has_like_hashes(first, second)) compare_without_hashes(first, second, compare);
  compare_checkpoints(first, second, compare);
  for (const yaml::Node& label : first.labels.items) {
    const yaml::Node* other = second.labels.find(label.key);
    if (other == nullptr) continue;
    compare("label " + label.key, trim(label.scalar), trim(other->scalar));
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
  for_each_recorded(first, second, [&](const auto& field, const auto& a, const auto& b) {
    if (field.changes_times && a != b) differences.push_back({field.key, a, b});
  });
  return differences;
}

std::vector<Conflict> find_all_differences(const Results& first, const Results& second) {
  std::vector<Conflict> differences;
  const Comparer compare{differences};
  compare("model_name", first.model_name, second.model_name);
  compare("dtype", first.dtype, second.dtype);
  compare("batch_size", first.batch_size, second.batch_size);
  compare(first.training || second.training ? "training" : "generation", job_text(first),
          job_text(second));
  compare("layers", first.layers, second.layers);
  const auto inputs = [](const Results& results) {
    return results.inputs.empty() ? "-" : inputs_text(results.inputs.begin()->second);
  };
  compare("inputs", inputs(first), inputs(second));
  const auto compare_keys = [&](const yaml::Node& a, const yaml::Node& b) {
    yaml::Node keys = a;
    keys.fill_from(b);
    for (const yaml::Node& item : keys.items) {
      const auto text = [&](const yaml::Node& part) {
        const yaml::Node* value = part.find(item.key);
        return value != nullptr ? yaml::one_line(*value) : "-";
      };
      // Results from before these keys are of TorchScript, and a trial changes no row's time.
      const std::set<std::string> both{text(a), text(b)};
      if (both == std::set<std::string>{"-", torchscript_name} && item.key == "runtime") continue;
      if (both.contains("-") && (item.key == "trial" || names_the_model(item.key))) continue;
      compare(item.key, text(a), text(b));
    }
  };
  // By default the budgets follow the free memory, so they differ between any two runs.
  const auto without_budgets = [](Settings settings) {
    settings.memory_budget_bytes = settings.device_memory_budget_bytes = {};
    return to_yaml(settings);
  };
  compare_keys(to_yaml(first.system), to_yaml(second.system));
  compare_keys(without_budgets(first.settings), without_budgets(second.settings));
  compare_keys(first.labels, second.labels);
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
  if (!knows_dtype(results) || !other.float_dtype.empty()) {
    results.dtype = other.dtype;
    results.float_dtype = other.float_dtype;
  }
  results.add_warnings(other.warnings);
  results.model_name = other.model_name;
  results.batch_size = other.batch_size;
  results.layers = other.layers;
  const bool was_given = results.generation && results.generation->is_context_given;
  results.generation = other.generation;
  if (results.generation && was_given) results.generation->is_context_given = true;
  results.training = other.training;
  results.system = filled_from(results.system, other.system);
  results.settings = filled_from(results.settings, other.settings);
  Digests digests = results.settings.checkpoint.value_or({});
  digests.merge(other.settings.checkpoint.value_or({}));
  if (!digests.empty()) results.settings.checkpoint.set(digests);
  results.runtime = filled_from(results.runtime, other.runtime);
  if (results.trial.empty()) results.trial = other.trial;
  results.labels.fill_from(other.labels);
  results.other.fill_from(other.other);
  if (results.structure.empty()) results.structure = other.structure;
  if (results.timeline.empty()) results.timeline = other.timeline;
  results.inputs.insert(other.inputs.begin(), other.inputs.end());
}

}  // namespace shardprof
