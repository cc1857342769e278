#include <yaml-cpp/emitter.h>
#include <yaml-cpp/emittermanip.h>

#include <algorithm>
#include <set>

#include "common/text.hpp"
#include "orchestrator/io/yaml.hpp"

namespace shardprof::yaml {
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
