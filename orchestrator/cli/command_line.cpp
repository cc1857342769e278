#include "orchestrator/cli/command_line.hpp"

#include <fmt/format.h>

#include "orchestrator/base/installation.hpp"
#include "orchestrator/cli/commands.hpp"
#include "orchestrator/cli/help.hpp"
#include "orchestrator/cli/spellings.hpp"
#include "orchestrator/process/programs.hpp"

namespace shardprof::cli {
namespace {

/// PipeEdge has two flags of several letters behind one dash, which CLI11 would read as `-d tm`.
Texts with_long_flags(Texts arguments) {
  if (arguments.empty() || arguments[0] != "convert") return arguments;
  for (std::string& word : arguments) {
    const std::string flag = word.substr(0, word.find('='));
    if (flag == "-dtm") word.replace(0, flag.size(), "--dev-type-mem");
    if (flag == "-dtb") word.replace(0, flag.size(), "--dev-type-bw");
  }
  return arguments;
}

/// `value` is what was read from `text`. `hint` says what else the flag takes.
int count_within(const std::string& flags, const std::string& text,
                 std::optional<std::int64_t> value, int least, int most, const char* hint) {
  if (value && *value >= least && *value <= most) return static_cast<int>(*value);
  const bool has_separator = !value && text.find_first_of(".,_' ") != std::string::npos;
  throw CLI::ValidationError(
      flags, fmt::format("'{}' is not a whole number from {} to {}{}{}", text, least, most, hint,
                         has_separator ? "; put nothing between the thousands" : ""));
}

int print_versions(Console& console) {
  print_result("shardprof " + version() + "\n");
  try {
    print_result(output_of(worker_launch({"--version"})) + "\n");
  } catch (const Error& error) {
    console.warning(std::string("LibTorch's version is not known: ") + error.what());
  }
  return 0;
}

}  // namespace

int run_command(const Texts& arguments, const Context& context) {
  CLI::App app(
      "Measures a language model or any other network, and finds its best split over your devices.",
      "shardprof");
  app.set_help_flag("-h,--help", "Print examples and the common flags");
  app.set_help_all_flag("--help-all", "Print every flag");
  app.set_version_flag("--version", "", "Print the versions of shardprof and LibTorch");
  app.require_subcommand(0, 1);
  app.option_defaults()->take_last();
  Program program{app, context};
  add_tune_command(program);
  add_profile_commands(program);
  add_results_commands(program);
  add_plan_commands(program);
  add_model_commands(program);
  add_reference_command(program);
  accept_other_spellings(app);
  try {
    const Texts words = with_long_flags(arguments);
    app.parse(Texts(words.rbegin(), words.rend()));
  } catch (const CLI::CallForVersion&) {
    return print_versions(context.console);
  } catch (const CLI::CallForHelp&) {
    print_result(help_text(app, false, stdout_style()));
    return 0;
  } catch (const CLI::CallForAllHelp&) {
    print_result(help_text(app, true, stdout_style()));
    return 0;
  } catch (const CLI::ParseError& error) {
    const std::string command =
        app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw UsageError(std::string(error.what()) + "; see `shardprof " + command + "--help`");
  }
  if (app.get_subcommands().empty()) throw UsageError("name a command; see `shardprof --help`");
  return program.chosen();
}

CLI::Option* add_flag(CLI::App& app, const std::string& flags, const char* type,
                      const std::string& help, const TakeText& take) {
  return app.add_option_function<std::string>(flags, take, help)->type_name(type);
}

CLI::Option* add_repeated(CLI::App& app, const std::string& flags, const char* type,
                          const std::string& help, const TakeText& take) {
  const auto take_each = [take](const Texts& values) { std::ranges::for_each(values, take); };
  return app.add_option_function<Texts>(flags, take_each, help)
      ->type_name(type)
      ->allow_extra_args(false)
      ->take_all();
}

CLI::Option* with_commas(CLI::Option* option) {
  return option->delimiter(',')->transform([](const std::string& text) { return trim(text); });
}

int parse_count(const std::string& flags, const std::string& text, int least, int most) {
  return count_within(flags, text, parse_integer(text), least, most, "");
}

int parse_token_count(const std::string& flags, const std::string& text, int least) {
  return count_within(flags, text, parse_tokens(text), least, limits::tokens,
                      ", such as 8000, or 8k for 8192");
}

double parse_seconds(const std::string& flag, const std::string& text) {
  const bool has_unit = !text.empty() &&
                        std::isalpha(static_cast<unsigned char>(text.back())) != 0 &&
                        std::isdigit(static_cast<unsigned char>(text.front())) != 0;
  const double seconds = has_unit ? parse_duration(text) : parse_number(text).value_or(0);
  if (seconds <= 0) throw UsageError(flag + " takes seconds above 0, not " + text);
  return seconds;
}

void add_timeout(CLI::App& app, double& seconds) {
  add_value(app, "--timeout", "SECONDS", seconds,
            "Longest wait for one load, pass or split; if given, also for an export",
            std::bind_front(parse_seconds, "--timeout"))
      ->default_str(std::to_string(static_cast<int>(seconds)));
}

void add_timeout(CLI::App& app, std::optional<double>& seconds, const std::string& help) {
  add_value(app, "--timeout", "SECONDS", seconds, help + "; by default there is none",
            std::bind_front(parse_seconds, "--timeout"));
}

void add_cpus(CLI::App& app, std::optional<Cpus>& cpus) {
  add_value(app, "--cpus", "N,...", cpus, "Run only on these CPUs, such as 0-3,8", parse_cpus);
}

void add_format(CLI::App& app, std::string& format, const Texts& formats) {
  app.add_option("--format", format, "How to print it")
      ->check(CLI::IsMember(formats))
      ->capture_default_str();
}

}  // namespace shardprof::cli
