// The reference as completions for shells.
#include <fmt/format.h>

#include <algorithm>

#include "common/text.hpp"
#include "orchestrator/reference/reference.hpp"

namespace shardprof {
namespace {

/// With no word offered, bash completes file names, as `complete -o default` asks.
constexpr const char* bash_frame = R"(# bash completion for shardprof
_shardprof() {{
  local word command=shardprof current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}}
  local flags words
  # The shell parts --flag=value at the equals sign.
  if [[ $current == = ]]; then
    current=
  elif [[ $previous == = ]]; then
    previous=${{COMP_WORDS[COMP_CWORD-2]}}
  fi
  for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
    case "$command $word" in
      {}) command+=" $word" ;;
    esac
  done
  case $command in
{}  esac
  [[ $current == -* ]] && words=$flags
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}}
complete -o default -F _shardprof shardprof
)";

std::string bash_case(const CommandEntry& command) {
  std::vector<std::string> flags;
  std::vector<std::string> words;
  std::string values;
  words.reserve(command.commands.size());
  for (const auto& [name, help] : command.commands) words.push_back(name);
  for (const FlagEntry& argument : command.arguments) {
    std::ranges::copy(argument.choices, std::back_inserter(words));
  }
  for (const FlagEntry& flag : command.flags) {
    std::ranges::copy(flag.names, std::back_inserter(flags));
    if (flag.value.empty()) continue;
    values +=
        fmt::format("        {}) words='{}' ;;\n", join(flag.names, "|"), join(flag.choices, " "));
  }
  return fmt::format(
      "    '{}')\n      flags='{}'\n      case $previous in\n{}        *) words='{}' ;;\n      "
      "esac ;;\n",
      command.path, join(flags, " "), values, join(words, " "));
}

std::string in_quotes(const std::string& text) {
  return "'" + join(split(text, '\''), "'\\''") + "'";
}

/// The end of an `_arguments` spec, for a value.
std::string zsh_value(const FlagEntry& flag) {
  if (flag.value.empty()) return "";
  if (!flag.choices.empty()) return ":value:(" + join(flag.choices, " ") + ")";
  // A model's source may be a file too.
  const bool may_be_path = flag.takes_path || flag.names.empty();
  return ":" + flag.value + (may_be_path ? ":_files" : ": ");
}

std::string zsh_function(const CommandEntry& command) {
  const std::string name = "_" + join(split(command.path, ' '), "_");
  std::vector<std::string> specs;
  for (const FlagEntry& flag : command.flags) {
    for (const std::string& word : flag.names) {
      const bool joins_value = !flag.value.empty() && word.starts_with("--");
      specs.push_back(fmt::format("{}{}{}[{}]{}", flag.repeats ? "*" : "", word,
                                  joins_value ? "=" : "", escaped(flag.help, "[]"),
                                  zsh_value(flag)));
    }
  }
  for (const FlagEntry& argument : command.arguments) {
    specs.push_back((argument.repeats ? "*" : "") + zsh_value(argument));
  }
  std::string commands;
  if (!command.commands.empty()) {
    specs.insert(specs.end(), {":command:->command", "*::argument:->argument"});
    const auto entry = [](const auto& one) { return in_quotes(one.first + ":" + one.second); };
    commands = fmt::format(
        "  local -a names=(\n    {})\n  case $state in\n"
        "    command) _describe command names ;;\n"
        "    argument) (( $+functions[{name}_$line[1]] )) && {name}_$line[1] ;;\n  esac\n",
        join(command.commands, "\n    ", entry), fmt::arg("name", name));
  }
  return fmt::format(
      "\n{}() {{\n  local context state state_descr line\n  local -A opt_args\n  _arguments \\\n   "
      " {}\n{}}}\n",
      name, join(specs, " \\\n    ", [](const std::string& spec) { return in_quotes(spec); }),
      commands);
}

}  // namespace

std::string bash_completions(const Reference& reference) {
  const auto path = [](const CommandEntry& command) { return "'" + command.path + "'"; };
  return fmt::format(bash_frame, join(reference, "|", path), join(reference, "", bash_case));
}

std::string zsh_completions(const Reference& reference) {
  // The file is either loaded from fpath, as the function's body, or sourced.
  return "#compdef shardprof\n" + join(reference, "", zsh_function) +
         "\nif [[ $funcstack[1] == _shardprof ]]; then\n  _shardprof \"$@\"\nelse\n"
         "  compdef _shardprof shardprof\nfi\n";
}

}  // namespace shardprof
