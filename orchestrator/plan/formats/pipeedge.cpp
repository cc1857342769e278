#include "orchestrator/plan/formats/pipeedge.hpp"

#include <fmt/format.h>
#include <set>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using yaml::Node;

/// This is what its MB and Mb count in.
constexpr double pipeedge_mega = 1 << 20;

// PipeEdge ignores other keys, so its files may have them.
const Keys model_keys{"layers", "parameters_in", "parameters_out", "mem_MB"};
const Keys type_keys{"bw_Mbps", "mem_MB", "model_profiles"};
const Keys profile_keys{"batch_size", "dtype", "time_s"};

/// Gives the file's top level to `read`.
template <typename Read>
auto with_file(const std::string& path, Read read) {
  return yaml::in_file(path, [&] { return read(yaml::parse(read_file(path))); });
}

std::string no_such(const std::string& what, const std::string& name, const Node& map) {
  constexpr std::size_t most_shown = 5;
  std::vector<std::string> names;
  names.reserve(map.items.size());
  for (const Node& item : map.items) names.push_back(item.key);
  return fmt::format(
      "there is no {} {}{}", what, name,
      names.empty() ? "" : "; it has " + join(nearest(name, names, most_shown), ", "));
}

std::vector<double> read_per_layer(const Node& list, int layers) {
  if (std::ssize(list.as_list()) != layers) {
    throw yaml::BadValue(list.line, fmt::format("{} has {} entries for {} layers", list.key,
                                                list.items.size(), layers));
  }
  return yaml::read_list(list, std::mem_fn(&Node::as_quantity));
}

double bytes_per_element(const std::string& dtype) {
  static const std::map<std::string, double> without_bits{
      {"bool", 1}, {"half", 2}, {"short", 2}, {"float", 4}, {"int", 4}, {"double", 8}, {"long", 8}};
  if (dtype.find_first_of("0123456789") != std::string::npos) {
    return static_cast<double>(element_bytes(dtype));
  }
  const auto found = without_bits.find(split(dtype, '.').back());
  if (found != without_bits.end()) return found->second;
  throw UsageError("the size of '" + dtype + "' is not known; name a type such as torch.float16");
}

struct ModelSizes {
  std::vector<double> cut_elements;
  std::vector<double> memory_mb;
};

ModelSizes read_model(const Node& models, const std::string& name,
                      std::vector<std::string>& warnings) {
  const Node* model = models.find(name);
  if (model == nullptr) throw yaml::BadValue(0, no_such("model", name, models));
  refuse_misspelt_keys(*model, model_keys);
  const auto layers = static_cast<int>(model->at("layers").as_int(1, limits::layers));
  const auto count = [](const Node& node) { return static_cast<double>(node.as_int(0)); };
  const Node& list = model->at("parameters_out");
  const std::vector<double> out = yaml::read_list(list, count);
  if (out.empty() || std::ssize(out) > layers) read_per_layer(list, layers);
  if (std::ssize(out) < layers) {
    warnings.push_back(fmt::format("parameters_out has {} entries for {} layers, so it repeats",
                                   out.size(), layers));
  }
  ModelSizes sizes{{count(model->at("parameters_in"))},
                   read_per_layer(model->at("mem_MB"), layers)};
  for (int layer = 0; layer < layers; ++layer)
    sizes.cut_elements.push_back(out[layer % out.size()]);
  return sizes;
}

/// Empty if the type has no profile that matches. Of several, the last counts.
std::optional<Capacity> read_capacity(const Node& type, const PipeEdgeQuestion& question,
                                      const ModelSizes& model) {
  refuse_misspelt_keys(type, type_keys);
  const Node* times = nullptr;
  const Node& profiles = type.section("model_profiles").section(question.model_name);
  for (const Node& profile : profiles.as_list()) {
    refuse_misspelt_keys(profile, profile_keys);
    const std::string dtype = trim(profile.at("dtype").as_text());
    if (canonical_dtype(dtype).value_or(dtype) == question.dtype &&
        profile.at("batch_size").as_int(0) == question.batch_size) {
      times = &profile.at("time_s");
    }
  }
  if (times == nullptr) {
    // A slip there would silently leave the type out.
    for (const Node& profile : profiles.as_list()) {
      const Node& dtype = profile.at("dtype");
      if (!canonical_dtype(trim(dtype.as_text()))) dtype.reject("a type, such as torch.float32");
    }
    return std::nullopt;
  }
  Capacity capacity{.memory_bytes = type.at("mem_MB").as_quantity() * pipeedge_mega,
                    .bytes_per_s = type.at("bw_Mbps").as_quantity() * pipeedge_mega / 8};
  for (const double time_s : read_per_layer(*times, static_cast<int>(model.memory_mb.size()))) {
    const double memory_mb = model.memory_mb[capacity.layers.size()];
    capacity.layers.push_back(
        {.time_s = time_s, .weights_bytes = whole_bytes(memory_mb * pipeedge_mega)});
  }
  return capacity;
}

std::vector<HostType> read_hosts(const Node& devices, std::vector<std::string>& warnings) {
  std::vector<HostType> types;
  std::set<std::string> seen;
  for (const Node& type : devices.as_map()) {
    std::vector<std::string> hosts = read_host_names(type);
    if (hosts.empty()) continue;
    types.push_back({type.key, std::move(hosts)});
    for (const std::string& host : types.back().hosts) {
      if (seen.insert(host).second) continue;
      warnings.push_back("the host " + host + " is listed twice, and counts as two devices");
    }
  }
  if (types.empty()) throw yaml::BadValue(0, "it lists no hosts");
  return types;
}

std::vector<HostType> with_capacities(std::vector<HostType> listed, const Node& defined,
                                      const PipeEdgeQuestion& question, const ModelSizes& model,
                                      std::vector<std::string>& warnings) {
  const std::string wanted = fmt::format("a profile of {} with {} at batch size {}",
                                         question.model_name, question.dtype, question.batch_size);
  std::vector<HostType> types;
  for (HostType& type : listed) {
    const Node* node = defined.entry(type.name);
    if (node == nullptr) {
      throw Error(fmt::format("{} has hosts of an undefined type: in {} {}", question.devices_file,
                              question.types_file, no_such("type", type.name, defined)));
    }
    if (auto capacity = read_capacity(*node, question, model)) {
      type.capacity = std::move(*capacity);
      types.push_back(std::move(type));
    } else {
      warnings.push_back(fmt::format("the type {} is skipped: it lacks {}", type.name, wanted));
    }
  }
  if (types.empty()) {
    throw yaml::BadValue(0, "no type with hosts has " + wanted + "; check -m, -d and -b");
  }
  return types;
}

}  // namespace

Scenario scenario_from_pipeedge(const PipeEdgeQuestion& question, const QueueDepths& queues,
                                std::vector<std::string>& warnings) {
  if (!fs::exists(question.models_file)) {
    throw Error("there is no " + question.models_file +
                "; name a results file, a --cluster, or PipeEdge's files with -M, -T and -D");
  }
  const ModelSizes model = with_file(question.models_file, [&](const Node& models) {
    return read_model(models, question.model_name, warnings);
  });
  const std::vector<HostType> listed = with_file(
      question.devices_file, [&](const Node& devices) { return read_hosts(devices, warnings); });
  Scenario scenario{.model_name = question.model_name,
                    .batch_size = question.batch_size,
                    .names = std::vector<std::string>(model.memory_mb.size()),
                    .has_bare_layers = true};
  Problem& problem = scenario.problem;
  problem.types = with_file(question.types_file, [&](const Node& defined) {
    return with_capacities(listed, defined, question, model, warnings);
  });
  if (question.dtype == "torch.int64") {
    warnings.emplace_back(
        "every activation is taken for torch.int64; if only the input is, as with BERT, write the "
        "model's floating-point type in " +
        question.types_file + " and give that to -d");
  }
  const auto element_size = bytes_per_element(question.dtype);
  for (const double elements : model.cut_elements) {
    problem.cut_bytes.push_back(elements * element_size * question.batch_size);
  }
  problem.buffers = {
      .in = 1 + queues.in, .out = 1 + queues.out, .in_of_first = 1, .out_of_last = 1 + queues.out};
  return scenario;
}

namespace {

template <typename OfRow>
Node per_layer(const Results& whole, OfRow of_row) {
  return yaml::list_of(whole.layer_rows, [&](const auto& entry) { return of_row(entry.second); });
}

Node elements_of(const std::vector<Shape>& shapes) {
  return to_yaml(whole_bytes(count_elements(shapes)));
}

/// Guards against an -o that names some other file.
void check_kind(const Node& file, const char* what, const Keys& keys) {
  const auto is_telling = [&](const Node& item) {
    return item.key != "mem_MB" && std::ranges::count(keys, item.key) > 0;
  };
  const auto refuse = [&](const Node& place) {
    throw yaml::BadValue(place.line, fmt::format("this is not a file of {}; check -o", what));
  };
  if (file.is_scalar() || file.kind == Node::Kind::list) refuse(file);
  for (const Node& entry : file.items) {
    const bool is_begun = entry.items.size() == 1 && entry.items[0].key == "mem_MB";
    const bool is_empty =
        entry.items.empty() && !entry.is_scalar() && entry.kind != Node::Kind::list;
    if (!is_begun && !is_empty && std::ranges::none_of(entry.items, is_telling)) refuse(entry);
  }
}

[[noreturn]] void refuse_to_replace(const Node& entry, const std::string& what) {
  throw yaml::BadValue(entry.line, what + " already exists; -f replaces it");
}

/// A type's other profiles may depend on these, so not even -f changes them.
void settle(Node& type, const std::string& name, const char* key, const char* flag,
            const std::optional<double>& given) {
  const Node* known = type.find(key);
  if (known == nullptr && !given) {
    throw yaml::BadValue(0,
                         fmt::format("the type {} is new, so it needs {} ({})", name, flag, key));
  }
  if (known == nullptr) {
    const bool is_whole = static_cast<double>(whole_bytes(*given)) == *given;
    type.set(key, is_whole ? to_yaml(whole_bytes(*given)) : yaml::number(*given));
  } else if (given && known->as_quantity() != *given) {
    throw yaml::BadValue(
        known->line,
        fmt::format("the type {} has {} {}, not {}; leave out {}, or name another type", name, key,
                    known->scalar, *given, flag));
  }
}

}  // namespace

bool add_model(Node& models, const Results& whole, bool overwrite) {
  check_kind(models, "models", model_keys);
  const Node* known = models.find(whole.model_name);
  if (known != nullptr && !overwrite) refuse_to_replace(*known, "the model " + whole.model_name);
  Node model;
  model.set("layers", yaml::integer(whole.layers));
  model.set("mem_MB", per_layer(whole, [](const Row& row) { return yaml::number(row.memory_mb); }));
  model.set("parameters_in", elements_of(whole.layer_row(1)->shape_in));
  model.set("parameters_out",
            per_layer(whole, [](const Row& row) { return elements_of(row.shape_out); }));
  const bool replaces = known != nullptr;
  models.set(whole.model_name, std::move(model));
  return replaces;
}

DeviceType device_type_of(const ClusterType& type) {
  const double mbps = 8 * type.resources.bytes_per_s.value_or(0) / pipeedge_mega;
  return {type.name, std::floor(type.resources.memory_bytes.value() / pipeedge_mega),
          std::round(100 * mbps) / 100};
}

bool add_device_profile(Node& types, const DeviceType& type, const Results& whole, bool overwrite) {
  check_kind(types, "device types", type_keys);
  Node entry = types.section(type.name);
  settle(entry, type.name, "bw_Mbps", "-dtb", type.bandwidth_mbps);
  settle(entry, type.name, "mem_MB", "-dtm", type.memory_mb);

  Node profile;
  profile.set("batch_size", yaml::integer(whole.batch_size));
  profile.set("dtype", yaml::text(whole.activation_dtype()));
  profile.set("time_s",
              per_layer(whole, [](const Row& row) { return yaml::number(row.additive_s()); }));

  Node by_model = entry.section("model_profiles");
  Node profiles = yaml::list();
  profiles.items = by_model.section(whole.model_name).as_list();
  bool replaces = false;
  for (Node& known : profiles.items) {
    if (known.at("dtype").as_text() != whole.activation_dtype() ||
        known.at("batch_size").as_int(0) != whole.batch_size) {
      continue;
    }
    if (!overwrite) {
      refuse_to_replace(
          known, fmt::format("a profile of {} on {} with {} at batch size {}", whole.model_name,
                             type.name, whole.activation_dtype(), whole.batch_size));
    }
    known = profile;
    replaces = true;
  }
  if (!replaces) profiles.items.push_back(std::move(profile));
  by_model.set(whole.model_name, std::move(profiles));
  entry.set("model_profiles", std::move(by_model));
  types.set(type.name, std::move(entry));
  return replaces;
}

bool edit_yaml_file(const std::string& path, const std::function<bool(Node&)>& edit) {
  // One with nothing but comments could be in any language.
  constexpr FileKind yaml_file{"YAML", [](const fs::path& file, const std::string& start) {
                                 const auto has_more = [](const std::string& line) {
                                   return !trim(line).empty() && trim(line)[0] != '#';
                                 };
                                 return file.extension() == ".yml" || file.extension() == ".yaml" ||
                                        std::ranges::any_of(split(start, '\n'), has_more);
                               }};
  const OutputFile output(path, yaml_file);
  bool replaced = false;
  output.update([&] {
    return yaml::in_file(path, [&] {
      Node file;
      if (fs::exists(output.path())) file = yaml::parse(read_file(output.path()));
      replaced = edit(file);
      return yaml::emit(file);
    });
  });
  return replaced;
}

}  // namespace shardprof
