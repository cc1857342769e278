// Kinds of flag that several commands have.
#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof::cli {

using Texts = std::vector<std::string>;

/// In decimal: CLI11's own conversion would read 010 as eight.
inline int parse_count(const std::string& flags, const std::string& text, int least, int most) {
  const std::optional<std::int64_t> value = parse_integer(text);
  if (!value || *value < least || *value > most) {
    throw CLI::ValidationError(flags, "'" + text + "' is not a whole number from " +
                                          std::to_string(least) + " to " + std::to_string(most));
  }
  return static_cast<int>(*value);
}

template <typename Target>
CLI::Option* add_count(CLI::App& app, const std::string& flags, Target& target, int least, int most,
                       const std::string& help) {
  const auto assign = [&target, flags, least, most](const std::string& text) {
    target = parse_count(flags, text, least, most);
  };
  CLI::Option* option = app.add_option_function<std::string>(flags, assign, help)->type_name("N");
  if constexpr (std::is_same_v<Target, int>) {
    if (target >= least) option->default_str(std::to_string(target));
  }
  return option;
}

template <typename Target>
CLI::Option* add_seconds(CLI::App& app, const std::string& flag, Target& target,
                         const std::string& help) {
  const auto assign = [&target, flag](const std::string& text) {
    target = parse_number(text).value_or(0);
    if (target <= 0) throw UsageError(flag + " takes seconds above 0, not " + text);
  };
  return app.add_option_function<std::string>(flag, assign, help)->type_name("SECONDS");
}

inline void add_size(CLI::App& app, const std::string& flag, std::optional<std::uint64_t>& target,
                     const std::string& help) {
  app.add_option_function<std::string>(
         flag, [&](const std::string& text) { target = parse_size(text); }, help)
      ->type_name("SIZE");
}

/// An option that may be repeated, with one value each time.
inline CLI::Option* add_repeated(CLI::App& app, const std::string& flags, const std::string& help,
                                 const std::function<void(const std::string&)>& take) {
  return app
      .add_option_function<Texts>(
          flags, [take](const Texts& values) { std::ranges::for_each(values, take); }, help)
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

inline void add_cpus(CLI::App& app, std::optional<Cpus>& cpus) {
  app.add_option_function<std::string>(
         "--cpus", [&](const std::string& text) { cpus = parse_cpus(text); },
         "Run only on these CPUs, such as 0-3,8")
      ->type_name("N,...");
}

inline void check_distinct(const std::string& flag, const fs::path& output,
                           const fs::path& results) {
  const auto resolved = [](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path));
  };
  if (resolved(output) == resolved(results)) {
    throw UsageError(flag + " names the results file itself; choose another");
  }
}

inline void add_format(CLI::App& app, std::string& format, const Texts& formats) {
  app.add_option("--format", format, "How to print it")
      ->check(CLI::IsMember(formats))
      ->capture_default_str();
}

inline void add_timeout(CLI::App& app, double& seconds) {
  add_seconds(app, "--timeout", seconds, "Longest wait for one load or pass")
      ->default_str(std::to_string(static_cast<int>(seconds)));
}

}  // namespace shardprof::cli
