// Every command and flag, as a page, a man page or completions for a shell.

#include <algorithm>
#include <fmt/format.h>
#include <string>
#include <vector>

#include "common/text.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/cli/commands.hpp"
#include "orchestrator/cli/help.hpp"

namespace shardprof::cli {
namespace {

/// The program first.
using Reference = std::vector<CommandEntry>;

/// With each of those characters preceded by a backslash.
std::string escaped(const std::string& text, std::string_view characters) {
  std::string result;
  for (const char c : text) {
    if (characters.find(c) != std::string_view::npos) result += '\\';
    result += c;
  }
  return result;
}

// The reference as pages to read.

/// What a command takes, as usage and meaning. Only the program itself lists --help.
std::vector<std::pair<std::string, std::string>> entries_of(const CommandEntry& command,
                                                            bool is_program) {
  std::vector<std::pair<std::string, std::string>> entries = command.commands;
  for (const auto* list : {&command.arguments, &command.flags}) {
    for (const FlagEntry& flag : *list) {
      if (is_program || !flag.asks_for_help()) entries.emplace_back(flag.usage(), flag.meaning());
    }
  }
  return entries;
}

std::string roff(const std::string& text) { return "\\&" + escaped(text, "\\-"); }

constexpr const char* man_ending = R"(.SH "EXIT STATUS"
0 when done, 1 after a failure, 2 for wrong usage, 130 when interrupted.
.SH ENVIRONMENT
.TP
.B SHARDPROF_PYTHON
The Python that runs the exporter.
.TP
.B SHARDPROF_API_KEY
The key that verify \-\-server sends.
.TP
.B XDG_CACHE_HOME
Where exported and split models are kept, in the folder shardprof; by default ~/.cache.
.TP
.B NO_COLOR
Turns colour off.
.SH "SEE ALSO"
The manual is in share/doc/shardprof, under the prefix of the installation.
)";

std::string markdown_reference(const Reference& reference) {
  std::string text =
      "# Command reference\n\nThis page is the output of `shardprof reference markdown`; `make "
      "docs` writes it again.\n";
  for (const CommandEntry& command : reference) {
    text += fmt::format("\n## {}\n\n{}\n\n```\n{}\n```\n\n| Takes | Meaning |\n|---|---|\n",
                        command.path, command.help, command.usage());
    for (const auto& [usage, meaning] : entries_of(command, &command == reference.data())) {
      text += fmt::format("| `{}` | {} |\n", escaped(usage, "|"), escaped(meaning, "|"));
    }
  }
  return text;
}

std::string man_page(const Reference& reference) {
  std::string text = fmt::format(
      ".TH SHARDPROF 1 \"\" \"shardprof {}\"\n.ad l\n.SH NAME\nshardprof \\- {}\n.SH SYNOPSIS\n",
      version(), reference.front().help);
  for (const CommandEntry& command : reference) {
    const bool is_program = &command == reference.data();
    if (!is_program) text += fmt::format(".SH \"{}\"\n{}\n.PP\n", command.path, roff(command.help));
    text += fmt::format(".B {}\n", roff(command.usage()));
    for (const auto& [usage, meaning] : entries_of(command, is_program)) {
      text += fmt::format(".TP\n.B {}\n{}\n", roff(usage), roff(meaning));
    }
  }
  return text + man_ending;
}

// The reference as completions for shells.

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

/// Adds the program or command, then each of its commands.
void describe_commands(const CLI::App& app, const std::string& path, Reference& reference) {
  reference.push_back(describe_command(app, path));
  for (const CLI::App* command : app.get_subcommands({})) {
    describe_commands(*command, path + " " + command->get_name(), reference);
  }
}

struct ReferenceCommand {
  std::map<std::string, std::string (*)(const Reference&)> forms{{"markdown", markdown_reference},
                                                                 {"man", man_page},
                                                                 {"bash", bash_completions},
                                                                 {"zsh", zsh_completions}};
  std::string form;

  void define(CLI::App& app) {
    app.add_option("form", form, "What to print")->required()->check(CLI::IsMember(forms));
  }

  int run(CLI::App& app, const Context& /*context*/) const {
    Reference reference;
    describe_commands(*app.get_parent(), app.get_parent()->get_name(), reference);
    print_result(forms.at(form)(reference));
    return 0;
  }
};

}  // namespace

void add_reference_command(Program& program) {
  program.add<ReferenceCommand>("reference",
                                "Print every command's flags, or completions for a shell");
}

}  // namespace shardprof::cli
