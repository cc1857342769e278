#include "orchestrator/cli/config_file.hpp"
#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  static const std::map<std::string, FlagKind> flags{{"random-weights", FlagKind::on_or_off},
                                                     {"model-name", FlagKind::one_value},
                                                     {"mode", FlagKind::values},
                                                     {"batch-size", FlagKind::comma_list},
                                                     {"label", FlagKind::pairs},
                                                     {"shape-input", FlagKind::shapes}};
  for (const ConfigEntry& entry : parse_config(input, flags)) {
    const FlagKind kind = flags.at(entry.flag);
    const bool takes_one =
        kind == FlagKind::on_or_off || kind == FlagKind::one_value || kind == FlagKind::comma_list;
    require(!takes_one || entry.values.size() == 1);
  }
}
