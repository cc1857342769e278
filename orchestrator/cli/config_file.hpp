// `--config FILE.yml`: flags as keys, such as `batch_size: 4` for `--batch-size 4`.
//
// CLI11 can read config files, but its errors name no line and suggest no key, and it cannot let a
// flag win over a key that contradicts it. So this code applies the keys to CLI11's options itself.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace shardprof {

/// What a flag takes.
enum class FlagKind { on_or_off, one_value, comma_list, values, pairs, shapes };

struct ConfigEntry {
  std::string flag;                 // without its dashes
  std::vector<std::string> values;  // as they would be typed; "true" or "false" for `on_or_off`
  int line = 0;
};

/// Throws `BadValue`, which for an unknown key suggests the nearest of `flags`.
std::vector<ConfigEntry> parse_config(const std::string& text,
                                      const std::map<std::string, FlagKind>& flags);

/// Sets the options of a parsed command from a config file, but for those that the command line
/// has set or contradicts. Throws `UsageError`.
void apply_config(CLI::App& command, const std::string& path);

}  // namespace shardprof
