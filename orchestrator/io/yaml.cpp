#include "orchestrator/io/yaml.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/text.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof::yaml {

void Node::reject(const std::string& expected) const {
  constexpr std::size_t longest = 40;
  std::string found = "'" + scalar.substr(0, longest) + (scalar.size() > longest ? "...'" : "'");
  if (kind == Kind::null) found = "nothing";
  if (kind == Kind::list) found = "a list";
  if (kind == Kind::map) found = "keys and values";
  const std::string subject = key.empty() ? "expected" : key + " must be";
  throw BadValue(line, fmt::format("{} {}, but found {}", subject, expected, found));
}

const std::vector<Node>& Node::as_list() const {
  if (kind != Kind::list && kind != Kind::null) reject("a list");
  return items;
}

const std::vector<Node>& Node::as_map() const {
  if (kind != Kind::map && kind != Kind::null) reject("keys and values");
  return items;
}

const std::string& Node::as_text() const {
  if (!is_scalar()) reject("text");
  return scalar;
}

bool Node::as_bool() const {
  const std::string word = lower_case(trim(scalar));
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word != "false" && word != "no" && word != "off") reject("true or false");
  return false;
}

std::int64_t Node::as_int(std::int64_t min, std::int64_t max) const {
  const std::optional<std::int64_t> value = parse_integer(scalar);
  if (value && *value >= min && *value <= max) return *value;
  reject(max == std::numeric_limits<std::int64_t>::max()
             ? fmt::format("a whole number of at least {}", min)
             : fmt::format("a whole number from {} to {}", min, max));
}

double Node::as_quantity() const {
  const std::optional<double> value = parse_number(scalar);
  if (!value && scalar.find(',') != std::string::npos) reject("a number with a decimal point");
  if (!value) reject("a finite number");
  if (*value < 0) reject("a number that is not negative");
  return std::abs(*value);  // -0.0
}

const Node* Node::find(std::string_view name) const {
  const auto found = std::ranges::find(as_map(), name, &Node::key);
  return found == items.end() || found->kind == Kind::null ? nullptr : &*found;
}

const Node& Node::at(std::string_view name) const {
  const Node* found = find(name);
  if (found == nullptr) throw BadValue(line, fmt::format("{} is missing", name));
  return *found;
}

const Node& Node::section(std::string_view name) const {
  static const Node nothing;
  const Node* found = find(name);
  return found != nullptr ? *found : nothing;
}

std::string Node::text_or(std::string_view name, const std::string& fallback) const {
  const Node* found = find(name);
  return found != nullptr ? found->as_text() : fallback;
}

Node& Node::set(const std::string& name, Node value) {
  kind = Kind::map;
  value.key = name;
  const auto found = std::ranges::find(items, name, &Node::key);
  return found == items.end() ? items.emplace_back(std::move(value)) : *found = std::move(value);
}

Node& Node::set(int number, Node value) {
  value.plain_key = true;
  return set(std::to_string(number), std::move(value));
}

void Node::erase(std::string_view name) {
  std::erase_if(items, [&](const Node& item) { return item.key == name; });
}

void Node::update(const Node& other) {
  for (const Node& item : other.items) set(item.key, item);
}

void Node::fill_from(const Node& other) {
  for (const Node& item : other.items) {
    if (find(item.key) == nullptr) set(item.key, item);
  }
}

Node text(std::string value) { return {.kind = Node::Kind::text, .scalar = std::move(value)}; }

Node integer(std::int64_t value) {
  return {.kind = Node::Kind::plain, .scalar = std::to_string(value)};
}

Node number(double value) {
  std::string digits = fmt::format("{}", value);
  if (digits.find('.') == std::string::npos) {
    digits.insert(std::min(digits.find('e'), digits.size()), ".0");
  }
  return {.kind = Node::Kind::plain, .scalar = std::move(digits)};
}

Node boolean(bool value) { return {.kind = Node::Kind::plain, .scalar = value ? "true" : "false"}; }

Node list() { return {.kind = Node::Kind::list}; }

Node map() { return {.kind = Node::Kind::map}; }

}  // namespace shardprof::yaml
