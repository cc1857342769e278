// The flags of `fleet`, and those of a rank.
#pragma once

#include "orchestrator/cli/profile_flags.hpp"

namespace shardprof::cli {

/// It becomes part of a file's name.
inline std::string checked_name(const std::string& flag, const std::string& name) {
  constexpr std::size_t longest = 100;
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  if (name.empty() || name.size() > longest || !std::ranges::all_of(name, is_plain)) {
    throw UsageError(flag + " takes a name of letters, digits, '-', '_' and '.', not '" + name +
                     "'");
  }
  return name;
}

inline void define_rank(CLI::App& app, RankOptions& rank) {
  app.option_defaults()->group("Under mpirun or srun");
  app.add_option_function<std::string>(
         "--host", [&](const std::string& name) { rank.host = checked_name("--host", name); },
         "This rank's name in the cluster; by default its hostname")
      ->type_name("NAME");
  app.add_option("--machine", rank.machine,
                 "Ranks that give the same name share hardware; by default those on one kernel do")
      ->type_name("NAME");
  app.add_flag("--keep-binding", rank.keep_binding,
               "Stay on the CPUs that mpirun chose, not this rank's share of the host")
      ->excludes("--cpus");
}

inline void define(CLI::App& app, FleetCommand& command) {
  app.add_option("-o,--output", command.folder,
                 "Folder for the results; one that exists is resumed")
      ->type_name("DIR");
  add_config(app);
  define_model(app, command.profile, "Samples per pass");
  app.get_option("--batch-size")->type_name("N");
  define_passes(app, command.profile);
  define_machine(app, command.profile);
  define_rank(app, command.rank);
  add_repeated(
      app, "--type", "This rank's device type, or HOST=NAME for any host's; may be repeated",
      [&](const std::string& text) {
        const std::size_t equals = text.find('=');
        if (equals == std::string::npos) {
          command.type = checked_name("--type", text);
        } else {
          command.types[text.substr(0, equals)] = checked_name("--type", text.substr(equals + 1));
        }
      })
      ->type_name("NAME");
}

inline void finish(CLI::App& app, FleetCommand& command) {
  finish(app, command.profile);
  if (command.folder.empty()) throw UsageError("fleet needs -o DIR");
  if (command.profile.batch_sizes.size() > 1) {
    throw UsageError("a fleet is profiled at one batch size; give each its own run and folder");
  }
}

}  // namespace shardprof::cli
