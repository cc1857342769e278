// Reads the definitions of the flags back, for the reference.
#pragma once

#include "orchestrator/cli/flag_kinds.hpp"
#include "orchestrator/reference/reference.hpp"

namespace shardprof::cli {

inline FlagEntry describe_flag(const CLI::Option& option) {
  FlagEntry entry{.help = option.get_description(),
                  .fallback = option.get_default_str(),
                  .repeats = option.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll};
  for (const std::string& name : option.get_snames()) entry.names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) entry.names.push_back("--" + name);
  if (option.get_expected_max() == 0) return entry;
  // "TEXT:{table,json}" where there are choices.
  entry.value = option.get_type_name();
  if (const std::size_t brace = entry.value.find('{'); brace != std::string::npos) {
    entry.choices = split(entry.value.substr(brace + 1, entry.value.size() - brace - 2), ',');
    entry.value = join(entry.choices, "|");
  }
  entry.takes_path = entry.value == "FILE" || entry.value == "DIR" || entry.value == "PATH";
  if (option.get_positional()) {
    entry.is_optional = !option.get_required();
    if (entry.choices.empty()) entry.value = option.get_name();
  }
  return entry;
}

/// Adds the program or command, then each of its commands.
inline void describe_commands(const CLI::App& app, const std::string& path, Reference& reference) {
  CommandEntry entry{path, app.get_description()};
  for (const CLI::Option* option : app.get_options()) {
    (option->get_positional() ? entry.arguments : entry.flags).push_back(describe_flag(*option));
  }
  const std::vector<const CLI::App*> commands = app.get_subcommands({});
  for (const CLI::App* command : commands) {
    entry.commands.emplace_back(command->get_name(), command->get_description());
  }
  reference.push_back(std::move(entry));
  for (const CLI::App* command : commands) {
    describe_commands(*command, path + " " + command->get_name(), reference);
  }
}

}  // namespace shardprof::cli
