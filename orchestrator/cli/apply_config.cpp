#include "orchestrator/cli/apply_config.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <set>

#include "orchestrator/cli/config_file.hpp"
#include "orchestrator/io/files.hpp"
#include "orchestrator/io/yaml.hpp"

namespace shardprof {
namespace {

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
