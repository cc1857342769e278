#include "orchestrator/reference/reference.hpp"

#include "common/text.hpp"

namespace shardprof {

std::string FlagEntry::usage() const { return trim(join(names, ", ") + " " + value); }

std::string FlagEntry::meaning() const {
  return fallback.empty() || value.empty() ? help : help + " (default: " + fallback + ")";
}

std::string CommandEntry::usage() const {
  std::string text = path + (commands.empty() ? " [flags]" : " COMMAND");
  for (const FlagEntry& argument : arguments) {
    const std::string word = argument.value + (argument.repeats ? "..." : "");
    text += argument.is_optional ? " [" + word + "]" : " " + word;
  }
  return text;
}

std::string escaped(const std::string& text, std::string_view characters) {
  std::string result;
  for (const char c : text) {
    if (characters.find(c) != std::string_view::npos) result += '\\';
    result += c;
  }
  return result;
}

}  // namespace shardprof
