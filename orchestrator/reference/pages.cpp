// The reference as pages to read.
#include <fmt/format.h>

#include "orchestrator/reference/reference.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof {
namespace {

/// What a command takes, as usage and meaning. Only the program itself lists --help.
std::vector<std::pair<std::string, std::string>> entries_of(const CommandEntry& command,
                                                            bool is_program) {
  std::vector<std::pair<std::string, std::string>> entries = command.commands;
  for (const auto* list : {&command.arguments, &command.flags}) {
    for (const FlagEntry& flag : *list) {
      if (is_program || flag.usage() != "-h, --help")
        entries.emplace_back(flag.usage(), flag.meaning());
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
.B XDG_CACHE_HOME
Where exported and split models are kept, in the folder shardprof; by default ~/.cache.
.TP
.B NO_COLOR
Turns colour off.
.SH "SEE ALSO"
The manual is in share/doc/shardprof, under the prefix of the installation.
)";

}  // namespace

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

}  // namespace shardprof
