#include "orchestrator/cli/config_file.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <set>

#include "common/text.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {
namespace {

using yaml::Node;
using Texts = std::vector<std::string>;

/// A key may be written as its flag is, with dashes.
std::string key_of(std::string flag) {
  flag = trim(flag);
  flag.erase(0, flag.find_first_not_of('-'));
  std::ranges::replace(flag, '-', '_');
  return flag;
}

/// As on the command line, it may be in any encoding.
std::string word_of(const Node& node) {
  if (node.is_scalar() && node.scalar.empty() && !node.key.empty()) node.reject_blank();
  return expand_home(node.as_path());
}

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

FlagKind kind_of(const CLI::Option& option) {
  if (option.get_expected_max() == 0) return FlagKind::on_or_off;
  if (option.get_type_name() == "SHAPE") return FlagKind::shapes;
  if (option.get_type_name() == "N,...") return FlagKind::comma_list;
  if (option.get_type_name() == "KEY=VALUE") return FlagKind::pairs;
  return option.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll ? FlagKind::values
                                                                             : FlagKind::one_value;
}

std::map<std::string, CLI::Option*> options_by_name(CLI::App& command) {
  std::map<std::string, CLI::Option*> options;
  for (CLI::Option* option : command.get_options()) {
    if (!option->get_configurable()) continue;
    for (const std::string& name : option->get_lnames()) options[name] = option;
    for (const std::string& name : option->get_snames()) options[name] = option;
  }
  return options;
}

/// The options that the command line has set, and those that say the same thing another way.
std::set<const CLI::Option*> settled_options(const std::map<std::string, CLI::Option*>& options) {
  std::set<const CLI::Option*> settled;
  for (const auto& [name, option] : options) {
    if (option->empty()) continue;
    settled.insert(option);
    for (const CLI::Option* excluded : option->get_excludes()) settled.insert(excluded);
    if (name == "warmup" && !option->as<bool>()) settled.insert(options.at("warmup-passes"));
    if (name == "warmup-passes") settled.insert(options.at("warmup"));
  }
  return settled;
}

void apply_entry(CLI::Option& option, const ConfigEntry& entry) {
  const auto is_set = [](const CLI::Option* other) { return !other->empty(); };
  if (is_set(&option) || std::ranges::any_of(option.get_excludes(), is_set)) {
    throw yaml::BadValue(entry.line, entry.flag + " repeats or contradicts an earlier key");
  }
  try {
    for (const std::string& value : entry.values) {
      const bool is_flag = kind_of(option) == FlagKind::on_or_off;
      option.add_result(is_flag ? option.get_flag_value(entry.flag, value) : value);
    }
    if (is_set(&option)) option.run_callback();
  } catch (const std::runtime_error& error) {
    throw yaml::BadValue(entry.line, error.what());
  }
}

}  // namespace

std::vector<ConfigEntry> parse_config(const std::string& text,
                                      const std::map<std::string, FlagKind>& flags) {
  std::map<std::string, std::string> flag_by_key;
  Keys keys;  // those to suggest
  for (const auto& [flag, kind] : flags) {
    flag_by_key[key_of(flag)] = flag;
    if (flag.size() > 1) keys.push_back(key_of(flag));
  }
  const Node root = yaml::parse(text);
  std::vector<ConfigEntry> entries;
  Node others = yaml::map();
  for (const Node& node : root.as_map()) {
    const auto known = flag_by_key.find(key_of(node.key));
    if (known == flag_by_key.end()) {
      others.items.push_back(node);
      continue;
    }
    if (node.kind == Node::Kind::null) node.reject_blank();
    entries.push_back({known->second, values_of(node, flags.at(known->second)), node.line});
  }
  drop_templates(others, keys);
  refuse_unknown_keys(others, keys);
  return entries;
}

void apply_config(CLI::App& command, const std::string& path) {
  const std::map<std::string, CLI::Option*> options = options_by_name(command);
  const std::set<const CLI::Option*> settled = settled_options(options);
  std::map<std::string, FlagKind> flags;
  for (const auto& [name, option] : options) flags[name] = kind_of(*option);
  try {
    yaml::in_file(path, [&] {
      for (const ConfigEntry& entry : parse_config(read_file(path), flags)) {
        CLI::Option* option = options.at(entry.flag);
        if (!settled.contains(option)) apply_entry(*option, entry);
      }
    });
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

}  // namespace shardprof
