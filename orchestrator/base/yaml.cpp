#include "orchestrator/base/yaml.hpp"

#include <algorithm>
#include <cmath>
#include <fmt/format.h>
#include <set>
#include <yaml-cpp/binary.h>
#include <yaml-cpp/emitter.h>
#include <yaml-cpp/emittermanip.h>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"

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

void Node::reject_blank() const {
  throw BadValue(line, key + " is blank; give it a value, or remove the key");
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
  if (has_stray_bytes)
    throw BadValue(line, "'" + scalar + "' is not UTF-8; save the file as UTF-8");
  return as_path();
}

const std::string& Node::as_path() const {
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

const Node* Node::entry(std::string_view name) const {
  const auto found = std::ranges::find(as_map(), name, &Node::key);
  return found == items.end() ? nullptr : &*found;
}

const Node* Node::find(std::string_view name) const {
  const Node* found = entry(name);
  return found == nullptr || found->kind == Kind::null ? nullptr : found;
}

const Node* Node::find_filled(std::string_view name) const {
  const Node* found = entry(name);
  if (found != nullptr && found->kind == Kind::null) found->reject_blank();
  return found;
}

const Node& Node::at(std::string_view name) const {
  const Node* found = entry(name);
  if (found == nullptr) throw BadValue(line, fmt::format("{} is missing", name));
  if (found->kind == Kind::null) found->reject("given a value");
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

std::string one_line(const Node& node) {
  if (node.is_scalar()) return node.scalar;
  const auto entry = [](const Node& item) {
    return (item.key.empty() ? "" : item.key + "=") + item.scalar;
  };
  return "{" + join(node.items, ", ", entry) + "}";
}

Node as_all_text(Node node) {
  if (node.kind == Node::Kind::null) node.reject_blank();
  if (node.is_scalar()) {
    node.as_text();
    node.kind = Node::Kind::text;
  }
  for (Node& item : node.items) item = as_all_text(std::move(item));
  return node;
}

Node list() { return {.kind = Node::Kind::list}; }

Node map() { return {.kind = Node::Kind::map}; }

namespace {

using Kind = Node::Kind;

// YAML allows 1024 characters as written, and yaml-cpp does not count the escapes that it adds.
constexpr std::size_t longest_simple_key = 160;

/// Whether every YAML version reads it as this same text without quotes.
bool needs_no_quotes(const std::string& text) {
  static const std::set<std::string> words{"y",  "n",   "yes",  "no",   "true",
                                           "on", "off", "null", "false"};
  const auto starts_well = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '/';
  };
  const auto goes_on_well = [&](char c) {
    return starts_well(c) || (c >= '0' && c <= '9') || c == '.' || c == '-';
  };
  return !text.empty() && starts_well(text.front()) && std::ranges::all_of(text, goes_on_well) &&
         !words.contains(lower_case(text));
}

void emit_scalar(YAML::Emitter& out, const std::string& scalar, bool plain) {
  if (valid_utf8(scalar) != scalar) {
    out << YAML::Binary(reinterpret_cast<const unsigned char*>(scalar.data()), scalar.size());
    return;
  }
  if (!plain && !needs_no_quotes(scalar)) out << YAML::DoubleQuoted;
  // yaml-cpp would leave these as they are, and YAML 1.1 refuses them or takes them for line
  // breaks.
  for (const char* awkward : {"\x7F", "\u2028", "\u2029"}) {
    if (scalar.find(awkward) != std::string::npos) out << YAML::EscapeNonAscii;
  }
  out << scalar;
}

/// Lists of scalars, and lists of those, take one line.
bool fits_a_line(const Node& node) {
  if (node.kind == Kind::map) return node.items.empty();
  return std::ranges::all_of(node.items, fits_a_line);
}

void emit_node(YAML::Emitter& out, const Node& node) {
  if (node.kind == Kind::null) {
    out << YAML::Null;
  } else if (node.is_scalar()) {
    emit_scalar(out, node.scalar, node.kind == Kind::plain);
  } else {
    const bool is_map = node.kind == Kind::map;
    if (fits_a_line(node)) out << YAML::Flow;
    out << (is_map ? YAML::BeginMap : YAML::BeginSeq);
    for (const Node& item : node.items) {
      if (is_map && item.key.size() > longest_simple_key) out << YAML::LongKey;
      if (is_map) emit_scalar(out, item.key, item.plain_key);
      emit_node(out, item);
    }
    out << (is_map ? YAML::EndMap : YAML::EndSeq);
  }
}

}  // namespace

std::string emit(const Node& root) {
  YAML::Emitter out;
  emit_node(out, root);
  if (!out.good()) throw Error("cannot write YAML: " + out.GetLastError());
  return std::string(out.c_str(), out.size()) + "\n";
}

}  // namespace shardprof::yaml

namespace shardprof {
namespace {

constexpr std::string_view opening =
    "# Written by shardprof. It is whole if its closing comment is.";
constexpr std::string_view closing = "# End of shardprof file.";

}  // namespace

std::string write_document(const yaml::Node& root) {
  return fmt::format("{}\n{}{}\n", opening, yaml::emit(root), closing);
}

yaml::Node read_document(const std::string& text, int newest_version) {
  if (text.find(opening) != std::string::npos && text.find(closing) == std::string::npos) {
    throw yaml::BadValue(0, fmt::format("the file is damaged: it is cut short. To keep its whole "
                                        "entries, delete the last one and add the line '{}'",
                                        closing));
  }
  yaml::Node root = yaml::parse(text);
  if (root.as_map().empty()) throw yaml::BadValue(0, "the file is empty or damaged");
  if (const yaml::Node* version = root.find_filled("format_version")) {
    if (version->as_int(1) > newest_version) {
      throw yaml::BadValue(version->line,
                           fmt::format("format_version {} is newer than this shardprof reads ({}); "
                                       "upgrade shardprof",
                                       version->scalar, newest_version));
    }
  }
  return root;
}

}  // namespace shardprof
