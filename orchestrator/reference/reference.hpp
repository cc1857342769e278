// The command line as plain data, and the forms in which it is printed. `--help` has the same
// source, so none of them can fall behind.
#pragma once

#include <string>
#include <vector>

namespace shardprof {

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

  /// "-b, --batch-size N".
  std::string usage() const;
  /// With the default.
  std::string meaning() const;
};

struct CommandEntry {
  std::string path;  // "shardprof convert models"
  std::string help;
  std::vector<FlagEntry> arguments;
  std::vector<FlagEntry> flags;
  std::vector<std::pair<std::string, std::string>> commands;  // name and help

  std::string usage() const;
};

/// The program first.
using Reference = std::vector<CommandEntry>;

std::string markdown_reference(const Reference& reference);
std::string man_page(const Reference& reference);
std::string bash_completions(const Reference& reference);
std::string zsh_completions(const Reference& reference);

/// With each of those characters preceded by a backslash.
std::string escaped(const std::string& text, std::string_view characters);

}  // namespace shardprof
