// Stored structs as YAML, by their lists of fields; see common/fields.hpp.
//
// A struct with a member `other` keeps there the keys that this release does not know, and they
// are written again after its own.
#pragma once

#include <cmath>
#include <map>
#include <optional>

#include "common/fields.hpp"
#include "common/tensors.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {

template <typename T>
yaml::Node to_yaml(const T& value);

/// Throws `BadValue`.
template <typename T>
T from_yaml(const yaml::Node& node);

/// A value that describes a run, such as a setting. Other releases and people write these too, so
/// it keeps its spelling, and must have its type only once something computes with it.
template <typename T>
struct Recorded {
  yaml::Node node;

  explicit operator bool() const { return node.kind != yaml::Node::Kind::null; }
  void set(const T& value) { node = to_yaml(value); }
  /// `word` stands for no value, so that another run's value cannot stay behind in its place.
  void set(const std::optional<T>& value, const char* word) {
    node = value ? to_yaml(*value) : yaml::text(word);
  }
  /// These two throw `BadValue`.
  T value_or(const T& fallback) const { return *this ? from_yaml<T>(node) : fallback; }
  std::optional<double> quantity() const {
    return *this ? std::optional(node.as_quantity()) : std::nullopt;
  }
  /// For people, and for comparing. Empty if there is no value.
  std::string text() const { return *this ? yaml::one_line(node) : ""; }
};

namespace stored {

yaml::Node write_dim(const Dim& dim);
Dim read_dim(const yaml::Node& node);
std::vector<Shape> read_shapes(const yaml::Node& node);
yaml::Node write_rounded(double value, int decimals);

template <typename T>
bool is_blank(const T& value) {
  if constexpr (requires { value.empty(); }) {
    return value.empty();
  } else if constexpr (requires { !value; }) {
    return !value;
  } else {
    return to_yaml(value).items.empty();
  }
}

template <typename T, typename Options>
yaml::Node write_value(const T& value, const Options& options) {
  if constexpr (is_a<T, std::optional>) {
    return value ? write_value(*value, options) : yaml::Node();
  } else if constexpr (std::is_floating_point_v<T>) {
    return options.decimals < 0 ? yaml::number(value) : write_rounded(value, options.decimals);
  } else {
    return to_yaml(value);
  }
}

template <typename T, typename Options>
T read_value(const yaml::Node& node, const Options& options) {
  if constexpr (is_a<T, std::optional>) {
    return read_value<typename T::value_type>(node, options);
  } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    return static_cast<T>(node.as_int(options.least, options.most));
  } else {
    return from_yaml<T>(node);
  }
}

template <typename Owner, typename Value>
void put(yaml::Node& node, const Owner& owner, const Field<Owner, Value>& field) {
  const Value& value = owner.*field.member;
  if (field.presence == Field<Owner, Value>::Presence::optional && is_blank(value)) return;
  if (field.is_omitted != nullptr && field.is_omitted(owner)) return;
  node.set(field.key, field.write != nullptr ? field.write(value) : write_value(value, field));
}

template <typename Owner, typename Value>
void put(yaml::Node& node, const Owner& owner, const InlinedField<Owner, Value>& field) {
  for (yaml::Node& item : to_yaml(owner.*field.member).items) node.items.push_back(std::move(item));
}

/// Null if it has none.
template <Stored T>
const char* first_required_key() {
  const char* key = nullptr;
  for_each_field<T>([&]<typename Entry>(const Entry& field) {
    if (key == nullptr && field.presence == Entry::Presence::required) key = field.key;
  });
  return key;
}

using Keys = std::vector<std::string>;

template <typename Owner, typename Value>
void take(const yaml::Node& node, Owner& owner, const Field<Owner, Value>& field, Keys& known) {
  known.emplace_back(field.key);
  const bool is_required = field.presence == Field<Owner, Value>::Presence::required;
  if (const yaml::Node* value = is_required ? &node.at(field.key) : node.find(field.key)) {
    owner.*field.member =
        field.read != nullptr ? field.read(*value) : read_value<Value>(*value, field);
  }
}

template <typename Owner, typename Value>
void take(const yaml::Node& node, Owner& owner, const InlinedField<Owner, Value>& field,
          Keys& known) {
  const auto take_all = [&]<typename Part>(Part& part) {
    for_each_field<Part>([&](const auto& inner) { take(node, part, inner, known); });
  };
  if constexpr (!is_a<Value, std::optional>) {
    take_all(owner.*field.member);
  } else if (node.find(first_required_key<typename Value::value_type>()) != nullptr) {
    take_all((owner.*field.member).emplace());
  }
}

/// A map of the keys that are not among `known`.
yaml::Node other_keys(const yaml::Node& node, const Keys& known);

}  // namespace stored

template <typename T>
yaml::Node to_yaml(const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return yaml::boolean(value);
  } else if constexpr (std::is_integral_v<T>) {
    return yaml::integer(static_cast<std::int64_t>(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    return yaml::number(value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return yaml::text(value);
  } else if constexpr (std::is_same_v<T, Dim>) {
    return stored::write_dim(value);
  } else if constexpr (is_a<T, Recorded>) {
    return value.node;
  } else if constexpr (is_a<T, std::optional>) {
    return value ? to_yaml(*value) : yaml::Node();
  } else if constexpr (is_a<T, std::vector>) {
    return yaml::list_of(value, to_yaml<typename T::value_type>);
  } else if constexpr (is_a<T, std::map>) {
    yaml::Node node = yaml::map();
    for (const auto& [key, item] : value) node.set(key, to_yaml(item));
    return node;
  } else {
    yaml::Node node = yaml::map();
    for_each_field<T>([&](const auto& field) { stored::put(node, value, field); });
    if constexpr (requires { value.other; }) node.fill_from(value.other);
    return node;
  }
}

template <typename T>
T from_yaml(const yaml::Node& node) {
  if constexpr (std::is_same_v<T, bool>) {
    return node.as_bool();
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(node.as_int(0));
  } else if constexpr (std::is_floating_point_v<T>) {
    return node.as_quantity();
  } else if constexpr (std::is_same_v<T, std::string>) {
    return node.as_text();
  } else if constexpr (std::is_same_v<T, Dim>) {
    return stored::read_dim(node);
  } else if constexpr (std::is_same_v<T, std::vector<Shape>>) {
    return stored::read_shapes(node);
  } else if constexpr (is_a<T, Recorded>) {
    return {node};
  } else if constexpr (is_a<T, std::vector>) {
    return yaml::read_list(node, from_yaml<typename T::value_type>);
  } else if constexpr (is_a<T, std::map>) {
    T items;
    for (const yaml::Node& item : node.as_map()) {
      items[item.key] = from_yaml<typename T::mapped_type>(item);
    }
    return items;
  } else {
    T value;
    stored::Keys known;
    for_each_field<T>([&](const auto& field) { stored::take(node, value, field, known); });
    if constexpr (requires { value.other; }) value.other = stored::other_keys(node, known);
    return value;
  }
}

template <Stored T>
std::vector<std::string> keys_of() {
  std::vector<std::string> keys;
  for_each_field<T>([&](const auto& field) {
    if constexpr (requires { field.key; }) {
      keys.emplace_back(field.key);
    } else {
      using Part = std::remove_cvref_t<decltype(std::declval<T>().*field.member)>;
      for (std::string& key : keys_of<Part>()) keys.push_back(std::move(key));
    }
  });
  return keys;
}

/// Throws `BadValue`, naming the nearest of `known`, if the map has any other key.
void refuse_unknown_keys(const yaml::Node& node, const std::vector<std::string>& known);

/// With the fields that only `second` has.
template <Stored T>
T filled_from(const T& first, const T& second) {
  yaml::Node node = to_yaml(first);
  node.fill_from(to_yaml(second));
  return from_yaml<T>(node);
}

}  // namespace shardprof
