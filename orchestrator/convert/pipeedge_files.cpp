#include "orchestrator/convert/pipeedge_files.hpp"

#include <fmt/format.h>

#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/results/distinct_weights.hpp"
#include "orchestrator/results/whole_profile.hpp"

namespace shardprof {
namespace {

using yaml::Node;

template <typename OfRow>
Node per_layer(const Results& whole, OfRow of_row) {
  return yaml::list_of(whole.layer_rows, [&](const auto& entry) { return of_row(entry.second); });
}

Node elements_of(const std::vector<Shape>& shapes) {
  return bytes_to_yaml(whole_bytes(count_elements(shapes)));
}

/// Guards against an -o that names some other file.
void check_kind(const Node& file, const char* what, const char* key_of_other_kind) {
  for (const Node& entry : file.as_map()) {
    const bool has_keys = entry.kind == Node::Kind::map || entry.kind == Node::Kind::null;
    if (has_keys && entry.find(key_of_other_kind) == nullptr) continue;
    throw yaml::BadValue(entry.line, fmt::format("this is not a file of {}; check -o", what));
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
    type.set(key, is_whole ? bytes_to_yaml(whole_bytes(*given)) : yaml::number(*given));
  } else if (given && known->as_quantity() != *given) {
    throw yaml::BadValue(
        known->line,
        fmt::format("the type {} has {} {}, not {}; leave out {}, or name another type", name, key,
                    known->scalar, *given, flag));
  }
}

}  // namespace

bool add_model(Node& models, const Results& whole, bool overwrite) {
  check_kind(models, "models", "bw_Mbps");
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

bool add_device_profile(Node& types, const DeviceType& type, const Results& whole, bool overwrite) {
  check_kind(types, "device types", "parameters_in");
  Node entry = types.section(type.name);
  settle(entry, type.name, "bw_Mbps", "-dtb", type.bandwidth_mbps);
  settle(entry, type.name, "mem_MB", "-dtm", type.memory_mb);

  Node profile;
  profile.set("batch_size", yaml::integer(whole.batch_size));
  profile.set("dtype", yaml::text(whole.dtype));
  profile.set("time_s",
              per_layer(whole, [](const Row& row) { return yaml::number(row.additive_s()); }));

  Node by_model = entry.section("model_profiles");
  Node profiles = yaml::list();
  profiles.items = by_model.section(whole.model_name).as_list();
  bool replaces = false;
  for (Node& known : profiles.items) {
    if (known.at("dtype").as_text() != whole.dtype ||
        known.at("batch_size").as_int(0) != whole.batch_size) {
      continue;
    }
    if (!overwrite) {
      refuse_to_replace(
          known, fmt::format("a profile of {} on {} with {} at batch size {}", whole.model_name,
                             type.name, whole.dtype, whole.batch_size));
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

}  // namespace shardprof
