#include "orchestrator/cli/spellings.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof::cli {
namespace {

std::string usual_dtype(const std::string& text) { return canonical_dtype(text).value_or(text); }

/// The same for all spellings of one choice.
std::string spelling_key(const std::string& text) {
  std::string key = lower_case(usual_dtype(trim(text)));
  std::erase_if(key, [](char c) { return c == '-' || c == '_' || c == '.'; });
  return key;
}

void accept_spellings_of(CLI::Option& option) {
  if (const std::vector<std::string> choices = choices_of(option); !choices.empty()) {
    option.transform([choices](const std::string& text) {
      const auto found = std::ranges::find(choices, spelling_key(text), spelling_key);
      return found != choices.end() ? *found : text;
    });
  } else if (option.check_lname("dtype")) {
    option.transform(usual_dtype);
  } else if (option.check_lname("device") || option.check_lname("devices") ||
             option.check_lname("against")) {
    option.transform([](const std::string& text) { return lower_case(trim(text)); });
  }
}

}  // namespace

std::vector<std::string> choices_of(const CLI::Option& option) {
  // CLI11 tells them only in the name of the type, as in "TEXT:{table,json}".
  const std::string type = option.get_type_name();
  const std::size_t brace = type.find('{');
  if (brace == std::string::npos) return {};
  return split(type.substr(brace + 1, type.rfind('}') - brace - 1), ',');
}

void accept_other_spellings(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) accept_spellings_of(*option);
  for (CLI::App* command : app.get_subcommands({})) accept_other_spellings(*command);
}

}  // namespace shardprof::cli
