// Stored structs as YAML, by their lists of fields; see common/fields.hpp.
//
// An unknown key is an error. But a struct with a member `other` keeps there those that are no slip
// for one of its own, as they are the user's, and they are written again after its own.
#pragma once

#include <algorithm>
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

/// A value that describes a run, such as a setting. It may be absent, or a word such as "auto".
template <typename T>
struct Recorded {
  using Value = T;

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

// Checking a map's keys. One that starts with "x-" is always the user's own, and is let through.

using Keys = std::vector<std::string>;

/// Throws `BadValue`, naming the nearest of `known`, if the map has any other key.
void refuse_unknown_keys(const yaml::Node& node, const Keys& known);
/// The same, but only for a key that is a slip for one that the map lacks.
void refuse_misspelt_keys(const yaml::Node& node, const Keys& known);
/// Removes the unknown entries of a file's top level that are there to define anchors.
void drop_templates(yaml::Node& root, const Keys& known);
/// "unknown key 'memroy'; did you mean memory?"
std::string describe_unknown_key(const std::string& key, const Keys& known);
bool is_known_or_own(const std::string& key, const Keys& known);

template <Stored T>
const Keys& keys_of() {
  static const Keys all = [] {
    Keys keys;
    for_each_field<T>([&](const auto& field) {
      using Part = std::remove_cvref_t<decltype(std::declval<T>().*field.member)>;
      if constexpr (requires { field.key; }) {
        keys.emplace_back(field.key);
      } else if constexpr (is_a<Part, std::optional>) {
        std::ranges::copy(keys_of<typename Part::value_type>(), std::back_inserter(keys));
      } else {
        std::ranges::copy(keys_of<Part>(), std::back_inserter(keys));
      }
    });
    if constexpr (requires { T::more_keys; }) {
      keys.insert(keys.end(), T::more_keys.begin(), T::more_keys.end());
    }
    return keys;
  }();
  return all;
}

namespace stored {

std::string read_text(const yaml::Node& node, Spelling spelling, const char* words);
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
  } else if constexpr (std::is_same_v<T, std::string>) {
    return read_text(node, options.spelling, options.words);
  } else if constexpr (is_a<T, Recorded>) {
    if (options.words != nullptr && node.scalar == options.words) return {yaml::text(node.scalar)};
    T value{to_yaml(read_value<typename T::Value>(node, options))};
    value.node.line = node.line;
    return value;
  } else {
    return from_yaml<T>(node);
  }
}

/// Whether a key with no value can stand for an empty one.
template <typename T>
constexpr bool is_container() {
  if constexpr (is_a<T, Recorded>) {
    return is_container<typename T::Value>();
  } else {
    return is_a<T, std::vector> || is_a<T, std::map>;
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

template <typename Owner, typename Value>
void take(const yaml::Node& node, Owner& owner, const Field<Owner, Value>& field, Keys& known) {
  known.emplace_back(field.key);
  const bool is_required = field.presence == Field<Owner, Value>::Presence::required;
  const yaml::Node* value = is_required             ? &node.at(field.key)
                            : is_container<Value>() ? node.find(field.key)
                                                    : node.find_filled(field.key);
  if (value == nullptr) return;
  owner.*field.member =
      field.read != nullptr ? field.read(*value) : read_value<Value>(*value, field);
}

template <typename Owner, typename Value>
void take(const yaml::Node& node, Owner& owner, const InlinedField<Owner, Value>& field,
          Keys& known) {
  const auto take_all = [&]<typename Part>(Part& part) {
    for_each_field<Part>([&](const auto& inner) { take(node, part, inner, known); });
  };
  if constexpr (!is_a<Value, std::optional>) {
    take_all(owner.*field.member);
  } else if (node.entry(first_required_key<typename Value::value_type>()) != nullptr) {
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
    constexpr bool keeps_others = requires { value.other; };
    (keeps_others ? refuse_misspelt_keys : refuse_unknown_keys)(node, keys_of<T>());
    Keys taken;
    for_each_field<T>([&](const auto& field) { stored::take(node, value, field, taken); });
    if constexpr (keeps_others) value.other = stored::other_keys(node, taken);
    return value;
  }
}

/// With the fields that only `second` has.
template <Stored T>
T filled_from(const T& first, const T& second) {
  yaml::Node node = to_yaml(first);
  node.fill_from(to_yaml(second));
  return from_yaml<T>(node);
}

}  // namespace shardprof
