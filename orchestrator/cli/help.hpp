// The command line as plain data, and the help that is made from it. The reference and the
// completions have the same source, so none of them can fall behind.
#pragma once

#include <CLI/CLI.hpp>

#include "common/text.hpp"
#include "orchestrator/base/terminal.hpp"

namespace shardprof::cli {

/// A flag, or an argument if it has no names.
struct FlagEntry {
  std::vector<std::string> names;
  std::string value;  // such as "FILE"; empty if it takes none
  std::string help;
  std::string fallback;
  std::vector<std::string> choices;
  bool takes_path = false;
  bool repeats = false;
  bool is_optional = true;
  std::string group;

  bool asks_for_help() const { return !names.empty() && names.back().starts_with("--help"); }

  /// "-b, --batch-size N".
  std::string usage() const { return trim(join(names, ", ") + " " + value); }

  /// With the default.
  std::string meaning() const {
    return fallback.empty() || value.empty() ? help : help + " (default: " + fallback + ")";
  }
};

struct CommandEntry {
  std::string path;  // "shardprof convert models"
  std::string help;
  std::vector<FlagEntry> arguments;
  std::vector<FlagEntry> flags;
  std::vector<std::pair<std::string, std::string>> commands;  // name and help

  std::string usage() const {
    std::string text = path + (commands.empty() ? " [flags]" : " COMMAND");
    for (const FlagEntry& argument : arguments) {
      const std::string word = argument.value + (argument.repeats ? "..." : "");
      text += argument.is_optional ? " [" + word + "]" : " " + word;
    }
    return text;
  }
};

/// Reads the definitions of its flags back.
CommandEntry describe_command(const CLI::App& app, const std::string& path);

/// Returns the help of the innermost command that the program's arguments have named. It has only
/// the common flags, unless `has_all`.
std::string help_text(const CLI::App& program, bool has_all, const Style& style);

}  // namespace shardprof::cli
