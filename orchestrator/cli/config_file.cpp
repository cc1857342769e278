#include "orchestrator/cli/config_file.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "orchestrator/io/files.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/yaml.hpp"

namespace shardprof {
namespace {

using yaml::Node;
using Texts = std::vector<std::string>;

std::string flag_of(const Node& entry, const std::map<std::string, FlagKind>& flags) {
  constexpr std::size_t longest_key = 60;
  std::string flag = trim(entry.key).substr(0, longest_key);
  flag.erase(0, flag.find_first_not_of('-'));
  std::ranges::replace(flag, '_', '-');
  if (flags.contains(flag)) return flag;
  Texts names;
  for (const auto& [name, kind] : flags) {
    if (name.size() > 1) names.push_back(name);
  }
  std::string guess = nearest(lower_case(flag), names, 1).at(0);
  std::ranges::replace(guess, '-', '_');
  throw yaml::BadValue(entry.line, "unknown key '" + entry.key.substr(0, longest_key) +
                                       "'; did you mean " + guess + "?");
}

std::string word_of(const Node& node) { return expand_home(node.as_text()); }

/// A list of numbers is one shape; any other list has a shape per item.
Texts shapes_of(const Node& node) {
  const auto is_size = [](const Node& item) { return parse_integer(item.scalar).has_value(); };
  const auto shape_of = [](const Node& item) {
    return item.is_scalar() ? item.scalar : "(" + join(item.as_list(), ",", word_of) + ")";
  };
  if (node.kind != Node::Kind::list) return {node.as_text()};
  if (!node.items.empty() && std::ranges::all_of(node.items, is_size)) return {shape_of(node)};
  return yaml::read_list(node, shape_of);
}

Texts values_of(const Node& node, FlagKind kind) {
  if (kind == FlagKind::on_or_off) return {node.as_bool() ? "true" : "false"};
  if (kind == FlagKind::shapes) return shapes_of(node);
  if (node.kind == Node::Kind::list && kind != FlagKind::one_value) {
    const Texts words = yaml::read_list(node, word_of);
    return kind == FlagKind::comma_list ? Texts{join(words, ",")} : words;
  }
  if (node.kind == Node::Kind::map && kind == FlagKind::pairs) {
    Texts pairs;
    for (const Node& item : node.items) pairs.push_back(item.key + "=" + item.as_text());
    return pairs;
  }
  if (!node.is_scalar()) node.reject("one value");
  return {word_of(node)};
}

}  // namespace

std::vector<ConfigEntry> parse_config(const std::string& text,
                                      const std::map<std::string, FlagKind>& flags) {
  const Node root = yaml::parse(text);
  std::vector<ConfigEntry> entries;
  for (const Node& node : root.as_map()) {
    const std::string flag = flag_of(node, flags);
    if (node.kind == Node::Kind::null) continue;
    entries.push_back({flag, values_of(node, flags.at(flag)), node.line});
  }
  return entries;
}

}  // namespace shardprof
